"""Threads, progress, text and local files: what knows nothing of stores."""
