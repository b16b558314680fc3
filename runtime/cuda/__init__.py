"""Runs plans on a GPU, through one small interface that an emulator can stand behind."""
