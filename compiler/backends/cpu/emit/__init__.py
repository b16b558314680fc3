"""The parts from which the generators write LLVM IR: registers, loops, loads, stores and tasks."""
