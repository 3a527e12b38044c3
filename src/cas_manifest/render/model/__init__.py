"""One view of a lineage: objects become cards and arrows, and crowds of cards become groups."""
