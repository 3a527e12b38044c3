"""Skipping a step whose result is on record. In doubt, a step runs."""
