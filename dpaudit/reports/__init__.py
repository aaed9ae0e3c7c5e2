"""Results for people: in words, in the terminal, and as one HTML page with figures."""
