"""A local folder as manifests, for storing it and for matching it by content."""
