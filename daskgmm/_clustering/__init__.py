"""Groups components into clusters of any shape, and matches their labels between fits."""
