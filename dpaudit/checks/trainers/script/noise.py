"""The noise that a script's optimizer really adds: its size in each tensor, and its freshness."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from dpaudit.checks.scripts.log import Agreement, TensorNoise

_PATTERN = 64  # Signs that identify a draw. Two fresh ones agree once in 2^63.
_COMPARED = 256
_MOST_TENSORS = 64  # Whose first draws are compared in all pairs.


class NoiseMeter:
    def __init__(self, tensors: list[TensorNoise]) -> None:
        self.tensors = tensors
        self.repeated: str | None = None
        """Two places that had the very same noise."""
        self._patterns: dict[bytes, tuple[int, int]] = {}
        self._agreements: dict[str, Agreement] = {}
        self._last: np.ndarray | None = None
        self._firsts: list[np.ndarray] = []

    def add(
        self, sums: Sequence[Tensor], noised: Sequence[Tensor], unit: float
    ) -> tuple[float, int]:
        """Note one step, and return its sum of squares in units of `unit`, and its draws.

        A weight whose noised sum is zero was masked. It releases nothing, so it is left out.
        """
        total, draws, heads = 0.0, 0, []
        for index, (tensor, before, after) in enumerate(
            zip(self.tensors, sums, noised, strict=True)
        ):
            noise = after.float() - before.float() if after.element_size() < 4 else after - before
            masked, silent = after.numel() - int(after.count_nonzero()), 0
            if masked:
                noise = noise.masked_fill(after == 0, 0)
                silent = int(((after == 0) & (before == 0)).sum())
            fewest, most = tensor.silent or (silent, silent)
            tensor.silent = min(fewest, silent), max(most, silent)
            tensor.chance_zeros = 8 + after.numel() // (100 if after.element_size() < 4 else 10**6)
            squares = (float(noise.norm()) / unit) ** 2
            if np.isfinite(squares):
                tensor.squares += squares
                tensor.draws += after.numel() - masked
                total, draws = total + squares, draws + after.numel() - masked
            heads.append(self._signs(index, noise))
        signs = np.concatenate(heads)
        if self._last is not None:
            self._compare("one step and the next", self._last, signs)
        self._last = signs
        self._firsts.append(np.array([head[0] for head in heads[:_MOST_TENSORS]], np.int8))
        return total, draws

    def _signs(self, index: int, noise: Tensor) -> np.ndarray:
        """The signs of a tensor's first draws, once they are compared with others of its own."""
        rows = noise.reshape(len(noise) if noise.dim() > 1 else 1, -1)[:2, :_COMPARED]
        signs, name = np.sign(np.nan_to_num(rows.cpu().numpy())), self.tensors[index].name
        self._compare(f"neighbouring weights of {name}", signs[0, :-1], signs[0, 1:])
        if len(signs) == 2:
            self._compare(f"neighbouring rows of {name}", signs[0], signs[1])
        head = signs.ravel()[:_PATTERN]
        if len(head) == _PATTERN and head.all() and self.repeated is None:
            place = len(self._firsts), index
            earlier = self._patterns.setdefault(np.packbits(head == head[0]).tobytes(), place)
            if earlier != place:
                self.repeated = " and ".join(
                    f"{self.tensors[tensor].name} in step {step + 1}"
                    for step, tensor in (earlier, place)
                )
        return signs[0]

    def _compare(self, between: str, first: np.ndarray, second: np.ndarray) -> None:
        if (agreement := self._agreements.get(between)) is None:
            agreement = self._agreements[between] = Agreement(between=between)
        products = first * second
        agreement.same += int((products > 0).sum())
        agreement.pairs += int(np.count_nonzero(products))

    def agreements(self) -> list[Agreement]:
        """Every comparison of signs: within tensors, between steps, and between tensors."""
        found = list(self._agreements.values())
        if self._firsts:
            firsts = np.array(self._firsts, float)
            balance, pairs = firsts.T @ firsts, np.abs(firsts).T @ np.abs(firsts)
            found += [
                Agreement(
                    between=f"{self.tensors[i].name} and {self.tensors[j].name}",
                    same=round((pairs[i, j] + balance[i, j]) / 2),
                    pairs=round(pairs[i, j]),
                )
                for i, j in zip(*np.triu_indices(len(pairs), 1), strict=True)
            ]
        return [agreement for agreement in found if agreement.pairs]
