"""The lowering of each ONNX op."""
