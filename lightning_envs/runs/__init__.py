"""What outlives one process: the run's id, and the folders that a restarted worker finds again."""
