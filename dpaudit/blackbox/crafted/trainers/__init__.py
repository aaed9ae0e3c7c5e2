"""The ways of running the user's code, one to a file. They run in the sandbox, and import torch."""
