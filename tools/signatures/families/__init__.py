"""One file for each family of ops. Each has a list called `OPS`."""
