"""Stacked models: the runs are the leading axis of every tensor, and train at once."""
