"""The continuous-batching loop: schedule, run the model, update."""
