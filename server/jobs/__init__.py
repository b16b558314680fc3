"""Takes a compile from its request to a stored plan: admission, the queue and the workers."""
