"""Read a trainer's log into one series for each metric."""
