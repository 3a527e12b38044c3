"""Signed statements of how an artifact was made, which an outsider can check."""
