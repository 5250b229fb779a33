"""The rules, a file for each family of operators. `table.py` imports each when it is first needed."""
