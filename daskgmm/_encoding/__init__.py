"""How a user's categorical and log-scaled features become the columns that a model describes."""
