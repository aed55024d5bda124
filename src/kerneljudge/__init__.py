"""Says whether a GPU kernel is right, how fast it is and why."""
