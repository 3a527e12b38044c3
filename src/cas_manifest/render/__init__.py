"""Lineage for people and programs: one view, and every format rendered from it."""
