"""The parts from which the generators write CUDA C++: scopes, expressions, loads, stores and teams of threads."""
