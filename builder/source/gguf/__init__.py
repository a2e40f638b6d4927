"""A GGUF file of a text model, through the reader that transformers has for it."""
