"""Matmuls and convolutions, and the tiles that attention shares with them."""
