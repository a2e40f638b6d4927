"""Reads a checkpoint: its files, its model's structure, its tensors and its tokenizer."""
