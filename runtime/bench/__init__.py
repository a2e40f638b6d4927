"""What `aotpack bench` measures."""
