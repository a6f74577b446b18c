"""Turns models into ONNX graphs, and runs those graphs."""
