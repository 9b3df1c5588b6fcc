"""How `GMMFeatureSplitter` chooses its columns, and splits each by its fitted mixture."""
