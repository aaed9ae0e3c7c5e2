"""Numerical loops that LLVM compiles for this processor and this model, when they are first used.

Each is tested against a slow, plain version. `jit` is the notation in which they are written, and
`program` joins the layers' loops into one step of training.
"""
