"""Ids, the bytes of a manifest, where keys lie, and the shapes of the built-in classes."""
