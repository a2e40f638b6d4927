"""The built-in targets. Each is found through its entry point, as an outside one would be."""
