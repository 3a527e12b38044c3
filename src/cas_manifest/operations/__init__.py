"""What can be done to a store: one verb a file."""
