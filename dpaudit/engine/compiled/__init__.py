"""Numerical loops compiled with Numba. Each is tested against a slow, plain version."""
