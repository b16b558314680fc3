"""An optimizing tensor compiler that runs as a service."""
