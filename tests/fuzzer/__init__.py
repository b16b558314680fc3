"""Hunts for miscompiles in random graphs. `make fuzz` runs it at length, and test_hunt.py briefly."""
