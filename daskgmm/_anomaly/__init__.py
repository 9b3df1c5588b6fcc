"""The outlier detector's mixtures, scores and thresholds."""
