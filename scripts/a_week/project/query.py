"""query.py NAME: count the rows of a version, where it lies."""

import sys

import duckdb

import cas_manifest as cas

duckdb.register_filesystem(cas.filesystem())
print(duckdb.read_csv(f"casm://{sys.argv[1]}").count("*").fetchall()[0][0])
