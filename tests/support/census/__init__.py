"""Which of transformers' decoder types build, and build right. `make census` runs it."""
