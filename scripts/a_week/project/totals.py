"""totals.py SALES TOTALS"""

import sys

import duckdb

duckdb.read_csv(sys.argv[1]).aggregate("shop, sum(cents)").order("shop").write_csv(sys.argv[2])
