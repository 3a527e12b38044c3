"""An Azure Blob Storage container as a backend."""
