"""The code that a step runs: its files, its commit and its packages."""
