"""Bringing in the history that another tool has kept."""
