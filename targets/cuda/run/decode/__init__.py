"""Kernels of our own for a decode step of a few requests, where launches cost more than weights."""
