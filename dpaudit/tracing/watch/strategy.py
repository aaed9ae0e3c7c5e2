"""Noise that is correlated between steps, and the strategy matrix that it amounts to.

If step t adds the noise `sum over k of B[t, k] z[k]`, publishing the steps is the same as
publishing `C x + z`, where x holds their sums and the strategy C is the inverse of B.
"""

import math
from typing import Any

import numpy as np
from scipy import linalg

from dpaudit.tracing.ledger import Ledger, NoisedStep
from dpaudit.tracing.watch.forms import Form, Span

Term = tuple[Any, int, Any]


class NoiseMixing:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.rows: dict[int, dict[int, float]] = {}
        """For each step, its multiples of earlier steps' draws, over that of its own."""
        self.shares: dict[int, float] = {}
        """For each step, its own draw's deviation over that of all its noise."""

    def own_term(self, span: Span) -> Term | None:
        """The one new draw in a release whose other noise is that of earlier steps' same tensor."""
        form, row, own = span.form, {}, []
        first = _first(form)
        if any(one.step is not first.step for one, *_ in form.sums):
            return None
        for term, factor in form.noise.items():
            found = term[0].released(term[1], term[1] + span.length)
            if not found:
                own.append(term)
                continue
            (start, stop, earlier), other = found[0], _first(found[0][2])
            is_alike = (start, stop) == (term[1], term[1] + span.length) and len(found) == 1
            is_single = len(earlier.noise) == 1 or other.step.index in self.shares
            if not (is_alike and is_single and other.key[1:] == first.key[1:]):
                return None
            if other.step.index >= first.step.index or other.step.index in row:
                return None
            row[other.step.index] = factor * _sign(earlier, term)
        if len(own) != 1 or not row:
            return None
        unit = form.noise[own[0]] * _sign(form, own[0])
        row, index = {step: factor / unit for step, factor in row.items()}, first.step.index
        known = self.rows.get(index, {} if first.step.entries else row)
        if known.keys() != row.keys() or not np.allclose(
            [row[k] for k in known], [*known.values()]
        ):
            return None
        self.rows[index], self.shares[index] = row, abs(unit) / form.deviation
        self.ledger.is_correlated = True
        return own[0]

    def is_uneven(self, step: NoisedStep) -> bool:
        """Whether another tensor of this step has correlated noise, when this one has not."""
        return step.index in self.rows

    def finish(self) -> None:
        """Scale the strategy's columns to length 1, and each step's noise to match."""
        if not self.rows:
            return
        steps = self.ledger.steps
        mixing = np.eye(len(steps))
        for index, row in self.rows.items():
            mixing[index, [*row]] = [*row.values()]
        strategy = linalg.solve_triangular(mixing, np.eye(len(steps)), lower=True)
        lengths = np.linalg.norm(strategy, axis=0)
        self.ledger.strategy = strategy / lengths
        for step, length in zip(steps, lengths.tolist(), strict=True):
            share = self.shares.get(step.index, 1.0) / length
            step.deviations = [float(f"{one * share:.4g}") for one in step.deviations]
            step.squares = [one * length**2 for one in step.squares]


def _first(form: Form) -> Any:
    return min((one for one, *_ in form.sums), key=lambda one: one.key)


def _sign(form: Form, term: Term) -> float:
    """That which gives a release's own draw the sign of its sum."""
    factor = min(form.sums.items(), key=lambda item: item[0][0].key)[1]
    return math.copysign(1, form.noise[term] * factor)
