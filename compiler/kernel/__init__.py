"""The loop-level description of a kernel, which every back end reads."""
