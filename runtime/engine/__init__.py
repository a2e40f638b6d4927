"""The continuous-batching loop: schedule, execute, update."""
