"""The run half: OpenVINO IR on a device."""
