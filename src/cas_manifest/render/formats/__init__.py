"""Each format, as a function of the view."""
