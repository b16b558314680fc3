"""Makes a plan of the chosen kernels: their order, their buffers, and donation."""
