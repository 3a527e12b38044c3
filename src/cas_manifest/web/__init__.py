"""The read-only view of a store in a browser, which `casm ui` serves."""
