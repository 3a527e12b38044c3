"""From local files to ids: scanning, hashing and storing them."""
