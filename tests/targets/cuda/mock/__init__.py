"""ONNX Runtime's real CUDA provider, on stand-ins for the CUDA libraries.

Kernels do nothing, so no number means anything. But the provider places nodes, chooses kernels,
allocates and captures graphs as it would on a GPU, and the stand-ins record all that.
"""
