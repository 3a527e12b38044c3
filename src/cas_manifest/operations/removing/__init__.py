"""Removing bytes that manifests still refer to, and putting that on record."""
