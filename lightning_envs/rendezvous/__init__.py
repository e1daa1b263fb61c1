"""How the ranks find each other, before any process group exists."""
