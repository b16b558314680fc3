"""The benchmark: zyxc against NumPy, PyTorch, JAX and ONNX Runtime. Run it with `python -m bench`."""
