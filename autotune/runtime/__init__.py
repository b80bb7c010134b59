"""This package runs a schedule. It knows nothing of ONNX, templates or logs."""
