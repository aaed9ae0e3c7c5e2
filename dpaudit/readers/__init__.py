"""Users' files, read as they are really saved. Nothing is unpickled or dropped silently."""
