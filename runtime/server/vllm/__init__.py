"""vLLM's pooling and tokenization routes."""
