"""Why an attack on zeroth-order training found little, from a few runs that are watched inside."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from dpaudit.core import randomness
from dpaudit.core.events import sensitivity
from dpaudit.game.blocks import Job, repeatable
from dpaudit.mechanisms.oracle import ChoiceQuery, Oracle, SlopeQuery
from dpaudit.mechanisms.zeroth_order import ZerothOrder

_RUNS = 4
_INEXACT = (
    "Any error in the rebuilt path leaves a part of them in the score. Try more models, more "
    "adversary.iterations, or a smaller learning rate."
)


@dataclass
class _Watcher(Oracle):
    """An oracle that notes the mean square of the data's own sums, in deviations of the noise."""

    squares: list[float] = field(default_factory=list)
    chooses: bool = False
    kept = None

    def slopes(self, query: SlopeQuery, noised: Callable[[Tensor], Tensor]) -> Tensor:
        sums = query.sums(query.parts)
        self.squares.append(float((sums / query.deviation).square().mean()))
        return noised(sums)

    def choice(self, query: ChoiceQuery, choose: Callable[[], Tensor]) -> Tensor:
        sums, self.chooses = query.sums(query.parts, query.candidates), True
        self.squares.append(float((sums / query.deviation).var(1, correction=0).mean()))
        return choose()


def explanation(job: Job, mechanism: ZerothOrder, share: float, adversary: str) -> str:
    """Why the attack reached only `share` of the accountant's separation, and what to try."""
    seed, watcher = randomness.audit_seed(job.seed, randomness.Stream.WATCHED), _Watcher()
    absent = np.zeros((_RUNS, job.strategy.copies, sensitivity(mechanism.adjacency)))
    block = job.problem.block(
        job.strategy.canary,
        absent,
        job.schedule,
        job.stops[-1:],
        job.seed,
        randomness.generator(seed),
    )
    with repeatable(seed):
        list(mechanism.run(block, watcher))
    size = np.sqrt(np.mean(watcher.squares))
    what = "losses differ between the candidates by" if watcher.chooses else "slopes are"
    sentences = [
        f"The attack reached about {share:.0%} of the separation that the accountant allows, which "
        "does not show that the training is more private."
    ]
    if np.isfinite(size):
        sentences.append(
            f"In {_RUNS} further runs, the data's own {what} {size:.2g} times the noise."
        )
    limit = mechanism.shortfall(len(job.problem.start))
    if job.threat_model == "known-directions":
        remedy = _INEXACT if adversary == "replay" else "Try adversary.name = 'replay'."
        return " ".join([*sentences, limit or remedy])
    if size > 0.5 and not watcher.chooses:
        sentences.append("Along secret directions they hide the canary like further noise.")
    else:
        sentences.append("Later steps also undo a part of the canary's push.")
    sentences += [
        "Try adversary.pretraining, which quietens the data, or adversary.name = 'replay', which "
        "subtracts them but is told the directions.",
        limit or "",
    ]
    return " ".join(sentences).strip()
