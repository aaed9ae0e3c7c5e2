"""A claim and the evidence against it in, a result with its verdict out."""
