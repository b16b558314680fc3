"""The programs and models that are raced."""
