"""Scores and membership in, bounds out. Every choice made on the scores is paid for here."""
