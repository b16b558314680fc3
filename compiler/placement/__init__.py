"""Decides on which device each kernel runs, and moves arrays between the devices."""
