"""Composes components into a model, and a model with its parameters into a mixture."""
