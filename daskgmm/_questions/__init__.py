"""What a fitted mixture says of some columns, given the others."""
