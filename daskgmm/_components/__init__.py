"""The mathematics of each kind of component, and the prior that keeps it from collapsing."""
