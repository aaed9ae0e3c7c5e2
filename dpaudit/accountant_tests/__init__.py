"""Testing accountants: each answer is set against a rigorous lower bound on the truth."""
