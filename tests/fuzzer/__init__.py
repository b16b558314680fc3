"""Hunts for miscompiles in random graphs. `make hunt` runs it at length, and test_hunt.py briefly."""
