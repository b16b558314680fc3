"""Works out named sizes in each call."""
