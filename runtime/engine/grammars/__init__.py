"""Structured output: holds a completion to a grammar, through llguidance."""
