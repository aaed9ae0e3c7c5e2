"""The probes of a function check, one object each, in NumPy only.

Every probe uses exactly the stated number of records. Those that are not canaries have a zero
gradient, so that an absent canary is the zero-out neighbour of a present one.
"""
