"""Check, time and store. Only `table` and `comparison` import pandas, which is slow to load."""
