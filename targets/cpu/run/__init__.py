"""The run half: loads one native library, and calls it."""
