"""The back ends, which turn a kernel's description into machine code."""
