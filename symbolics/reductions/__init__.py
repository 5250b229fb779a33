"""Reductions, cumulative operators, statistics, sorting and searching."""
