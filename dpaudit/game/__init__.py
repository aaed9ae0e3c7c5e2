"""The membership inference game: draw each run's coins, train in blocks, attack the models."""
