"""Your own canary and attack, on your own model and data: `python canaries/custom_canary.py`.

The canary is a real input: an image with only its corner pixel lit, which no digit has. In a
recipe the same function is `[adversary] name = "canaries/custom_canary.py:lit_corner"`.
"""

import sys

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import dpaudit


def lit_corner(setup):
    image, label = torch.zeros(1, 64), torch.tensor([3])
    image[0, 0] = 20.0
    canary = setup.records(image, label)
    with_blank = setup.records(torch.cat([image, 0 * image]), label.repeat(2))

    def attack(release):
        """How much better the model fits the canary than a blank image with the same label."""
        losses = with_blank.losses(release.parameters, np.arange(2))
        return losses[:, 1] - losses[:, 0]

    words = "The canary is an image with one corner lit, scored by its loss against a blank's."
    return dpaudit.Strategy(dpaudit.Canary(canary), attack, words)


if __name__ == "__main__":
    images, labels = load_digits(return_X_y=True)
    torch.manual_seed(0)
    result = dpaudit.run(
        {"models": int(sys.argv[1]) if sys.argv[1:] else 2000, "mechanism.epsilon": 4.0},
        model=nn.Linear(64, 10),
        data=(images / 16, labels),
        adversary=lit_corner,
    )
    print(result, f"Report: {result.report}", sep="\n\n")
