"""Passes over the ONNX graph, which run before lowering. Each has a file."""
