"""Fitting: the one loop over runs, update rules, the start, the floor and acceleration."""
