"""Holds a finished package to unmodified transformers."""
