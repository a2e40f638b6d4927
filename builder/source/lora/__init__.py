"""A peft adapter, merged into its base a tensor at a time."""
