"""What a caller may ask of the engine and of a request, checked."""
