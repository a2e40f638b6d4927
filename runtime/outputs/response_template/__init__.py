"""Parses a message by the `response_template` of its checkpoint, as transformers defines that."""
