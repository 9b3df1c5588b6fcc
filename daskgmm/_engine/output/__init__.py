"""Returns a result for each row, in the kind of container that the user passed."""
