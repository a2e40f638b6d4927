"""`LLM` and `AsyncLLM`, and the running engine that the server shares with them."""
