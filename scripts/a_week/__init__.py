"""A week of a team's work, with cas-manifest and with DVC. Run it with `scripts/week`."""
