"""`HashFS` and `HashAddress` from hashfs, with the types that it lacks in a stub beside this."""

from hashfs import HashAddress, HashFS

__all__ = ["HashAddress", "HashFS"]
