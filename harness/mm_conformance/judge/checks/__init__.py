"""The checks that lead to a verdict. table.py lists them all, one row each."""
