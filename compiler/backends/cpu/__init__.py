"""The CPU back end: kernel descriptions to LLVM IR and object code."""
