"""The build half: from graphs to OpenVINO IR."""
