"""The engine's options and a request's parameters, with their validation."""
