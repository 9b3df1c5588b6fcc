"""The saved file: its declared format, and readers of older versions. It knows no estimator."""
