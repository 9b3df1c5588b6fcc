"""One mixture for each group of rows. All groups take each step of EM together."""
