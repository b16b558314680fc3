"""`zyxc cache`: its commands, the argument that names a plan, and the tables of plans."""
