"""Compiled loops: rows and a density in, scores and moments out."""
