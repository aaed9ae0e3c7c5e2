"""What an audit found, and the one store that keeps it."""
