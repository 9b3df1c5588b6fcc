"""The classifier: which mixtures to fit to the classes, and how to combine and calibrate them."""
