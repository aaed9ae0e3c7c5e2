"""OpenDP's mean, sum and histogram at epsilon 1, on the columns of `records.csv`."""

import functools

import opendp.prelude as dp

dp.enable_features("contrib")
REGIONS = ["east", "north", "south", "west"]


def _space(kind, size=None):
    values = dp.atom_domain(T=float, nan=False) if kind is float else dp.atom_domain(T=kind)
    return dp.vector_domain(values, size=size), dp.symmetric_distance()


@functools.cache
def _mean(size):
    """Replacing a record is a distance of 2."""
    exact = _space(float, size) >> dp.t.then_clamp((0.0, 1.0)) >> dp.t.then_mean()
    return exact >> dp.m.then_laplace(exact.map(2))


_exact_sum = _space(float) >> dp.t.then_clamp((0.0, 1.0)) >> dp.t.then_sum()
_sum = _exact_sum >> dp.m.then_laplace(_exact_sum.map(1))
_histogram = _space(str) >> dp.t.then_count_by_categories(REGIONS) >> dp.m.then_laplace(1.0)


def mean(table):
    return _mean(len(table))(table["x"].tolist())


def total(table):
    return _sum(table["x"].tolist())


def histogram(table):
    return _histogram(table["region"].tolist())
