"""Samples a video's frames, and makes of them pieces that the vision tower takes like images."""
