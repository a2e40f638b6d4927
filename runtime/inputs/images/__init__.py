"""From what a user attaches to what a vision tower takes."""
