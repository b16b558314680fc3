"""The pages of a server: its dashboard, each plan's explanation, and the description of its API."""
