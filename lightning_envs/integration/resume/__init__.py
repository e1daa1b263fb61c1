"""Record what a fit's next steps depend on beyond Lightning's checkpoint, and put it back after a restart."""
