"""One reader for each launcher: a pure function that returns `None` for "not mine" and raises for "broken"."""
