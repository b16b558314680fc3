"""`zyxc.jit`: traces a Python function once for each key, and replays the trace in its place.

A call that no specialisation fits goes through these stages:

    reach -> key -> tracers -> swap them in -> run the function -> swap them out -> graph, recipes -> replay

`dispatcher.py` holds the specialisations, and `trace.py` reads as that line does.
"""
