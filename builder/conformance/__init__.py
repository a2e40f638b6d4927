"""The checks that every target and plugin must pass. docs/plugins.md shows how to run them."""
