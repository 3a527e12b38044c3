"""The graph that Refs make, read from stored bytes alone."""
