"""This package beside its peers, on the same work in one run. Start it with `scripts/benchmark`."""
