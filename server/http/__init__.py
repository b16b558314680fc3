"""The HTTP routes, and the server that listens for them."""
