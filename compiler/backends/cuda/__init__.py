"""The CUDA back end: kernel descriptions to CUDA C++."""
