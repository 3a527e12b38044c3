"""The `casm` command: parsing and printing only.

Each command imports the library inside its function, so that `casm --help` starts quickly.
"""
