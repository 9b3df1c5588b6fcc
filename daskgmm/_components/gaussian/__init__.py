"""Multivariate normal components, with scikit-learn's and mclust's covariance types."""
