"""A release and public knowledge in, scores out. No attack sees membership, iterates or noise."""
