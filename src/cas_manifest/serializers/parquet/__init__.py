"""How a DataFrame becomes a Parquet file and a description, and comes back exactly."""
