"""Turns messages, templates, tokens and pictures into a prompt."""
