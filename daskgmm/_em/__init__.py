"""Expectation-maximisation: `fit.fit_many` takes specs and returns results."""
