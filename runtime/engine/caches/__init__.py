"""What a model keeps of each request: pages of keys and values, and recurrent state."""
