"""Releases of a table at epsilon 1, correct and broken. `records.csv` is made-up data.

dpaudit check examples/releases.py:total --data examples/records.csv --epsilon 1 --delta 0
"""

import numpy as np
import pandas as pd

REGIONS, LABELS = ["east", "north", "south", "west"], [0, 1]
rng = np.random.default_rng()


def total(table):
    return np.clip(table["x"].to_numpy(), 0, 1).sum() + rng.laplace(0, 1)


def total_unclipped(table):
    return table["x"].to_numpy().sum() + rng.laplace(0, 1)


def synthetic(table, regions=REGIONS, rows=100):
    """Rows drawn from a noisy histogram of region and label."""
    cells = [(region, label) for region in regions for label in LABELS]
    found = list(zip(table["region"].tolist(), table["label"].tolist(), strict=True))
    counts = np.array([found.count(cell) for cell in cells]) + rng.laplace(0, 1, len(cells))
    weights = np.maximum(counts, 0) + 0.01
    drawn = rng.choice(len(cells), rows, p=weights / weights.sum())
    return pd.DataFrame([cells[index] for index in drawn], columns=["region", "label"])


def synthetic_own_domain(table):
    """The same, over the regions that occur in the data."""
    return synthetic(table, sorted(set(table["region"])) or REGIONS)
