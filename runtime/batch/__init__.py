"""Runs many requests through the server's handlers, into a file of results that can be resumed."""
