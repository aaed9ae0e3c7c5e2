"""Audits of one trained model: with canaries planted before training, or on its own records."""
