"""One class for each launcher, which starts the processes. Standard library only."""
