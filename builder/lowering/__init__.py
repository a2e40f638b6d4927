"""Chooses a target's lowerings, and holds what the targets' emitters share."""
