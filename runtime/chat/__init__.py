"""Tools and reasoning: how they go into a prompt, and how they are read from an answer."""
