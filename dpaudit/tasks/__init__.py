"""What is trained, and on what: data sets and models."""
