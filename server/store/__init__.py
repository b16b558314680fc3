"""Where plans and timings are kept: a user's cache and a team's store. `cache_key` says what a hit is."""
