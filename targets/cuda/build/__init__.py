"""The build half: from graphs to ONNX."""
