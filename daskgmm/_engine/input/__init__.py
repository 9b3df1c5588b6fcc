"""Turns the user's table, labels and weights into checked blocks of rows."""
