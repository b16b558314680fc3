"""Times and runs kernels and plans for the compiler, on made-up data."""
