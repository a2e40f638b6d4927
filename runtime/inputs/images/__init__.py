"""Loads, decodes and preprocesses images for a vision tower."""
