"""Small functions of data for the black-box check, and a way to check them in this process."""

import dataclasses
import json
import os
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd

from dpaudit.blackbox import audit
from dpaudit.blackbox.searched import target
from dpaudit.execution.options import Execution
from dpaudit.execution.processes import LocalPool
from dpaudit.readers.columns import Format
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.judge import Policy

VALUES = np.linspace(0.01, 0.99, 40)
AGES = np.random.default_rng(0).uniform(1, 95, 60)
WARDS = np.arange(120) % 4
ORDERS = np.column_stack([VALUES, np.random.default_rng(0).integers(3, size=(40, 3))])
TABLE = pd.DataFrame({"x": VALUES, "town": ["Ashby", "Brill"] * 19 + ["Ashby", "Crewe"]})


def checked(function, data=None, neighbours=None, bounds=None, levels=None, **options):
    """The outcome, with none of the seconds that workers take to start."""
    claimed = ClaimSettings.of(**{"epsilon": 1.0, "delta": 0.0} | (levels or {}))
    execution, options = Execution(1), {"runs": 40_000} | options
    found = target.of(function, data, neighbours, bounds, Format(), claimed, execution, **options)
    here = dataclasses.replace(found, executor=LocalPool(pickle.loads(found.executor.payload)))
    entropy = os.urandom
    try:
        return audit.run(function, here, claimed, Policy(), None, False).result
    finally:
        os.urandom = random._urandom = entropy


def noise(size=None, scale=1.0):
    return np.random.default_rng().laplace(0, scale, size) if size else np.random.laplace(0, scale)  # noqa: NPY002


def total(x):
    return np.clip(x, 0, 1).sum() + noise()


def halves(x):
    return np.array([(x <= 0.5).sum(), (x > 0.5).sum()])


def as_text(x):
    return json.dumps({"total": total(x)})


def mean(x, scale=1.0):
    return (float(np.clip(x, 0, 1).sum()) + noise(scale=scale)) / len(x)


def by_town(table, towns=("Ashby", "Brill", "Crewe")):
    found = table["town"].tolist()
    return {town: found.count(town) + noise() for town in towns}


def in_true_order(x):
    counts = halves(x)
    return {"ab"[i]: counts[i] + noise() for i in np.argsort(counts)}


def with_attrs(x):
    frame = pd.DataFrame({"total": [total(x)]})
    frame.attrs["rows"] = len(x)
    return frame


def in_a_closure(x):
    exact, noised = len(x), total(x)
    return SimpleNamespace(total=noised, share=lambda: noised / exact)


def bands(ages, edges=((0, 18), (18, 35), (35, 120))):
    return [((low <= ages) & (ages <= high)).sum() + noise() for low, high in edges]


def masked(wards):
    counts = np.array([(wards == ward).sum() for ward in range(4)])
    return np.ma.masked_array(counts + noise(4), mask=counts < 11)


def refuses_outliers(x):
    if (x > 1).any():
        raise ValueError("out of range")
    return total(x)


def restarts_at_a_record(x):
    """The centre of the upper half, or if that seems empty, a record."""
    upper = x[x > 0.5].clip(0, 1)
    size, summed = len(upper) + noise(scale=2), upper.sum() + noise(scale=2)
    return summed / size if size > 1 else x[int(random.random() * len(x))].clip(0, 1)


def best_split(x, y):
    return np.bincount(2 * (x > 0.5) + (y == 1), minlength=4).reshape(2, 2).max(1).sum()


class Nearest:
    """A model that shows its records only by its predictions."""

    def fit(self, x):
        self.predict = np.poly1d([x.max(initial=0), 0])
        return self


MODEL = Nearest()


def with_a_fee(orders):
    is_counted = (orders[:, 1] == 2) & (orders[:, 2] == 1)
    return (orders[:, 0].clip(0, 1) + 2 * (orders[:, 3] == 1))[is_counted].sum() + noise()


BROKEN = {
    "half the noise": (lambda x: np.clip(x, 0, 1).sum() + noise(scale=0.5), VALUES, {}),
    "a count with half the noise": (lambda x: len(x) + noise(scale=0.5), VALUES, {}),
    "no clipping": (lambda x: x.sum() + noise(), VALUES, {}),
    "no noise": (len, VALUES, {}),
    "a fixed seed": (lambda x: len(x) + np.random.default_rng(0).laplace(), VALUES, {}),
    "one draw for two counts": (lambda x: halves(x) + noise(), VALUES, {}),
    "whole noise on a real sum": (
        lambda x: np.clip(x, 0, 1).sum() + round(noise(scale=9)),
        VALUES,
        {},
    ),
    "a shape": (lambda x: noise(1 + int((x > 0.5).sum())), VALUES, {}),
    "an exception": (refuses_outliers, VALUES, {}),
    "a number in text": (lambda x: f"About {x.sum() + noise():.2f} in all", VALUES, {}),
    "a generator": (lambda x: (one for one in [total(x), len(x)]), VALUES, {}),
    "the order of keys": (in_true_order, VALUES, {}),
    "a frame's attrs": (with_attrs, VALUES, {}),
    "a closure": (in_a_closure, VALUES, {}),
    "one model, fitted again": (MODEL.fit, VALUES, {}),
    "keys from the data": (lambda t: by_town(t, sorted(set(t["town"]))), TABLE, {}),
    "a lone class": (
        lambda t: by_town(t, sorted(set(t["town"]))),
        TABLE,
        {"bounds": {"town": ["Ashby", "Brill", "Crewe"]}, "adjacency": "replace-one"},
    ),
    "a record, now and then": (restarts_at_a_record, VALUES, {"min_records": 40, "runs": 150_000}),
    "a record that changes its group": (
        lambda t: np.bincount(t[:, 1] > 0, t[:, 0].clip(0, 1), 2) + noise(2),
        np.stack([VALUES, np.arange(40) % 2], axis=1),
        {"adjacency": "replace-one", "runs": 150_000},
    ),
    "a mixture of two values": (
        lambda t: total(t[:, 0]) + 9 * ((t[:, 0] > 0.9) & (t[:, 1] == 1)).sum(),
        np.stack([VALUES, np.arange(40) // 10], axis=1),
        {},
    ),
    "a count that wraps round": (lambda x: len(x) % 256 + noise(), VALUES, {}),
    "gaps filled by the median": (
        lambda x: total(np.nan_to_num(x, nan=np.median([*x[~np.isnan(x)], 0.5]))),
        np.append(VALUES, np.nan),
        {},
    ),
    "unused categories": (
        lambda t: pd.Series([noise()], pd.CategoricalIndex(["a"], sorted({"a", *t["town"]}))),
        TABLE,
        {},
    ),
    "one odd record among many": (
        lambda rows: (len(rows) + noise(), [one for one in rows if one.endswith(".org")]),
        [f"{n}@mail.{'org' if n == 9 else 'com'}" for n in range(99)],
        {},
    ),
    "rows that equal a record, withheld": (
        lambda t: pd.DataFrame({"n": [n for n in range(90) if n not in set(t["n"])] + [0] * 99}),
        pd.DataFrame({"n": range(0, 90, 2)}),
        {},
    ),
    "the width of a text's type": (lambda t: np.array([*t["town"], ""])[:0], TABLE, {}),
    "a split chosen without noise": (
        lambda t: (
            len(t) + noise(),
            int(np.argmax([best_split(t[:, j], t[:, 2]) for j in (0, 1)])),
        ),
        np.stack([VALUES, VALUES, VALUES > 0.5], axis=1),
        {},
    ),
    "a tie": (lambda x: int(halves(x).argmax()), VALUES, {}),
    "bins that overlap": (bands, AGES, {"bounds": (0, 120)}),
    "a threshold on a true count": (masked, WARDS, {}),
    "a sum that wraps round": (
        lambda x: int(x.clip(0, 200).sum(dtype=np.int16)) + noise(scale=200),
        np.full(250, 100, np.int16),
        {},
    ),
    "a mean with half the noise": (lambda x: mean(x, 0.5), VALUES, {}),
    "a mean on tiny data": (mean, VALUES, {"adjacency": "add-remove"}),
    "a histogram under replacement": (
        lambda x: halves(x) + noise(2),
        VALUES,
        {"adjacency": "replace-one"},
    ),
    "a basket of any length": (lambda rows: sum(map(len, rows)) + noise(), [[1], [], [2]], {}),
    "an index's name": (lambda x: pd.Series([total(x)]).rename_axis(str(len(x) % 2)), VALUES, {}),
    "parts": (lambda d: d[0][d[1] == 1].sum() + noise(), (VALUES, np.arange(40) % 2), {}),
    "a fee on one kind of order": (with_a_fee, ORDERS, {"runs": 100_000}),
    "windows that overlap": (
        lambda x: (np.convolve(x > 2, np.ones(3), "valid") > 0).sum() + noise(),
        VALUES,
        {"adjacency": "replace-one"},
    ),
    "a top-up that few records get": (
        lambda x: (
            len(x) + 3 * ((abs(x[:, 0] - 0.31) < 0.02) & (x[:, 1] == ORDERS[12, 1])).sum() + noise()
        ),
        ORDERS[:, :2],
        {},
    ),
    "a list of dicts": (
        lambda rows: sum(r["x"] for r in rows) + noise(),
        TABLE.to_dict("records"),
        {},
    ),
}
CORRECT = {
    "a float, or NumPy's": (lambda x: (np.float64 if len(x) % 2 else float)(total(x)), VALUES, {}),
    "a sum": (total, VALUES, {}),
    "a sum within bounds": (lambda x: x.sum() + noise(), VALUES, {"bounds": "0:1"}),
    "an exception outside the bounds": (refuses_outliers, VALUES, {"bounds": (0, 1)}),
    "a histogram": (lambda x: halves(x) + noise(2), VALUES, {}),
    "text": (as_text, VALUES, {}),
    "dates with a zone": (
        lambda t: t["day"].notna().sum() + noise(),
        pd.DataFrame({"day": pd.to_datetime(["2024-03-01", None, "2024-03-02"], utc=True)}),
        {},
    ),
    "fixed keys": (by_town, TABLE, {}),
    "a mean of a public size": (mean, VALUES, {"adjacency": "replace-one"}),
    "a mean for one size only": (
        lambda x: np.clip(x, 0, 1).mean() + noise(scale=1 / 40),
        VALUES,
        {"adjacency": "replace-one"},
    ),
    "changing its input": (lambda x: x.clip(0, 1, out=x).sum() + noise(), VALUES, {}),
}
