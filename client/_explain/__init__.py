"""`zyxc explain`: joins a plan's report with its user's names, and tells it as text, JSON or a page."""
