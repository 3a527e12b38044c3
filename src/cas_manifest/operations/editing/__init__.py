"""Making the next version of a stored folder without its data: edit and merge."""
