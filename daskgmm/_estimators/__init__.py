"""The public classes: from parameters to specs, and from results to attributes."""
