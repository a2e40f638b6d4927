"""Structured output: constrains a completion to a grammar, through llguidance."""
