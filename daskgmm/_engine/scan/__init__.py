"""Runs a query over every block on the active scheduler, and merges the results."""
