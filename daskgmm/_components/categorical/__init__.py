"""Independent categorical distributions, one for each coded column."""
