"""Mixtures as NumPy values: densities, moments, samples, and the queries that a scan maps."""
