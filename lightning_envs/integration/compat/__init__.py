"""Lightning's private names, by subject. The rest of the package speaks to Lightning through these files."""
