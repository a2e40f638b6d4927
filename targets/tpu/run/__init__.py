"""The run half: it needs JAX's PJRT bindings, and on a TPU libtpu."""
