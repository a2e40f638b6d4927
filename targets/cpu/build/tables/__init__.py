"""Restates a model's tokenizer, chat template and vision family as tables for the C library."""
