"""The run half: ONNX on a GPU, or by the check route."""
