"""How a user's categories and amounts become the columns that a model describes."""
