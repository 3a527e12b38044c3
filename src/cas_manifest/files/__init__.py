"""Local files and folders: scanning, storing and restoring them."""
