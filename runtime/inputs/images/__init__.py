"""Loads, decodes and preprocesses images, documents and videos for a vision tower."""
