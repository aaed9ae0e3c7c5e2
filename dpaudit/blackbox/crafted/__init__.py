"""The game for training code, with crafted gradients as its neighbours and its scores."""
