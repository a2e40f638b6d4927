"""The `aotpack` command."""
