"""What the server and its clients need of the system: the home folder, files, forks and the log."""
