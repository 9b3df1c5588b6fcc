"""Where EM begins: from a summary of the rows to a first mixture."""
