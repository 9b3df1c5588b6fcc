"""Clusters of any shape, each a set of a mixture's components, and the numbers that they keep."""
