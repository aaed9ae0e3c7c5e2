"""A gauge's record of its own steps, from which their sizes and any weight decay are taken out.

Final weights cannot tell unequal steps from extra noise. So each movement is divided by its own
root mean square, and summed twice: as it is, and less its regression on the weights and on the
movement before it.
"""

import copy
import hashlib
import math

import numpy as np

_SCALE = 2.0**-60
"""It is saved this small, so that it counts for nothing where a whole state dict is clipped."""
_SEAL, _SAMPLED = 8, 2048
_WHOLE, _SHAPE = 0.95, 0.08
_KEPT, _JUMP = 4, 3.0
_UNNOISED = np.array([0.9, 0.5])
"""Cosines to the signs above which a movement, or what is new in it, is taken to have no noise."""


class Tally:
    def __init__(self, signs: np.ndarray) -> None:
        self.signs = signs.astype(np.float32)
        self.sums = np.zeros((2, len(signs)), np.float32)
        self.steps = 0
        self.has_unnoised_step = False
        """Whether it saw a local step, a step with no noise, or one that is not finite."""
        self.misshapen = 0
        """The steps whose movement was far from Gaussian, as when it is quantised or masked."""
        self.largest = [0.0] * _KEPT
        """The sizes of its largest movements, in ascending order."""
        self.weights: np.ndarray | None = None
        self.movement = np.zeros(len(signs), np.float32)

    @property
    def sample(self) -> slice:
        """Enough weights to tell whether any has moved."""
        return slice(None, None, len(self.signs) // _SAMPLED + 1)

    def is_at(self, sampled: np.ndarray) -> bool:
        return self.weights is not None and np.array_equal(self.weights[self.sample], sampled)

    def observe(self, weights: np.ndarray) -> None:
        last, self.weights = self.weights, np.array(weights, np.float32).reshape(-1)
        with np.errstate(all="ignore"):
            if last is not None and (moved := self.weights - last).any():
                self.largest = sorted([*self.largest, _rms(moved)])[1:]
                self._add(moved / abs(moved).max(), last / (abs(last).max() or 1))

    def _add(self, moved: np.ndarray, last: np.ndarray) -> None:
        moved /= _rms(moved)
        self.steps += 1
        if not (np.isfinite(moved).all() and np.isfinite(last).all()):
            self.has_unnoised_step = True
        else:
            earlier = last, self.movement
            products = np.array([[a @ b for b in earlier] for a in earlier], float)
            sizes = np.sqrt(products.diagonal()) + 1e-30
            aims = np.array([a @ moved for a in earlier]) / sizes
            factors = np.linalg.lstsq(products / np.outer(sizes, sizes), aims, 1e-5)[0] / sizes
            rest = moved - float(factors[0]) * last - float(factors[1]) * self.movement
            new = np.stack([moved, rest / max(_rms(rest), 1e-3)])
            self.has_unnoised_step |= bool((abs(new @ self.signs) > _UNNOISED * len(moved)).any())
            self.misshapen += bool(abs(abs(new[1]).mean() - math.sqrt(2 / math.pi)) > _SHAPE)
            self.sums, self.movement = self.sums + new, moved

    @property
    def has_jumped(self) -> bool:
        """Whether a movement dwarfs the rest, so that the weights do not follow from its steps."""
        return 0 < _JUMP * self.largest[0] < self.largest[-1]

    def covers(self, steps: int) -> bool:
        """Whether it can stand for that many noised steps. More movements were not all noised."""
        is_whole = _WHOLE * steps <= self.steps <= steps
        return is_whole and not (self.has_unnoised_step or self.has_jumped)

    def packed(self, weights: np.ndarray) -> np.ndarray:
        """What is saved beside these weights. It is sealed to them, so that any change shows."""
        (final := copy.copy(self)).observe(weights)
        counts = [final.steps, final.has_unnoised_step, final.misshapen, *final.largest]
        numbers = np.append(final.sums, np.array(counts, np.float32)) * _SCALE
        return np.append(numbers, _seal(numbers, weights))

    @classmethod
    def unpacked(cls, saved: np.ndarray, weights: np.ndarray, signs: np.ndarray) -> "Tally | None":
        """None if either was changed after saving, as by averaging or a cast."""
        saved = np.asarray(saved, np.float32).reshape(-1)
        numbers, tally, end = saved[:-_SEAL], cls(signs), 2 * len(signs)
        if len(numbers) != end + 3 + _KEPT or (saved[-_SEAL:] != _seal(numbers, weights)).any():
            return None
        numbers = numbers / np.float32(_SCALE)
        tally.sums = numbers[:end].reshape(2, -1)
        steps, unnoised, misshapen, *tally.largest = numbers[end:].tolist()
        tally.steps, tally.has_unnoised_step = int(steps), bool(unnoised)
        tally.misshapen = int(misshapen)
        tally.observe(weights)
        return tally


def _rms(values: np.ndarray) -> float:
    return math.sqrt(values @ values / len(values))


def _seal(numbers: np.ndarray, weights: np.ndarray) -> np.ndarray:
    content = b"".join(np.asarray(one, "<f4").tobytes() for one in (numbers, weights))
    return np.array([*hashlib.sha256(content).digest()[:_SEAL]], np.float32) * _SCALE
