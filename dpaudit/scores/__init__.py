"""The audit of membership scores that the user already has. Nothing here imports torch."""
