"""One class for each scheduler, which owns the job. Standard library only."""
