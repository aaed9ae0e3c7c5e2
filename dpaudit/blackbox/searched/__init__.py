"""The game for any function of data, with neighbours and a score that pilot runs find.

Data sets and events are held as Python source, which this package alone writes. The runs evaluate
that source, and a witness prints it, so the two cannot differ. None of it is read from a file.
"""
