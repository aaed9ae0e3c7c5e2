"""Membership inference attacks: each turns a release and public knowledge into scores.

No attack sees membership, iterates or noise.
"""
