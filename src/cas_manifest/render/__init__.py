"""Lineage as pictures and text."""
