"""Models that run on the worker, from ONNX weights."""
