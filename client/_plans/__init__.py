"""Gets a graph's plan: from the cache, the daemon, a team's server or this process."""
