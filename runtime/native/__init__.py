"""The runtime's native half, in LLVM IR: the thread pool, the executor and Python's way in."""
