"""Plan and run many files."""
