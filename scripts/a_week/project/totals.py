"""Sums the sales of each shop."""

import duckdb

duckdb.read_csv("sales.csv").aggregate("shop, sum(cents)").order("shop").write_csv("totals.csv")
print("Summed the sales.")
