"""The HTTP server. Only `aotpack run` imports it, since FastAPI is slow to load."""
