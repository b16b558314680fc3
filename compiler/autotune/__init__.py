"""Autotuning: replaces the cost model's estimates with measurements, for fusions and for schedules."""
