"""Pydantic models to and from plain JSON, spelled as cas-manifest 0.4.1 spelled them."""
