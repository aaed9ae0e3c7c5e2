"""The check of any function of data: search, count, and say what was found."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dpaudit.blackbox import game
from dpaudit.blackbox.game import Game
from dpaudit.blackbox.searched import events, witness
from dpaudit.blackbox.searched.budget import Budget
from dpaudit.blackbox.searched.calls import Twin
from dpaudit.blackbox.searched.counting import Attempt
from dpaudit.blackbox.searched.neighbours import ORDINARY
from dpaudit.blackbox.searched.options import SearchOptions
from dpaudit.blackbox.searched.search import FEWEST_COUPLES, WitnessSearch
from dpaudit.blackbox.searched.subject import Subject
from dpaudit.core.errors import AuditError, UserCodeError, listed
from dpaudit.execution.resume import Arrays, Runner
from dpaudit.results.schema import UNKNOWN_SHAPE, Status, Witness
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.evidence import PREMISES, Evidence

FEWEST_RUNS = 200
_ASSUMPTIONS = [
    "The runs are independent. Each got its own copy of its data set, in a random order.",
    "The pair and the event were chosen on pilot runs, and only later runs were counted. One "
    "false-alarm level and one confidence cover every event and every interim analysis.",
]
_SEEDED = (
    "Two processes drew the same noise: a generator is seeded on import, and whoever knows the "
    "seed can subtract the noise. The counted runs were seeded afresh."
)
_SEED_SHOWN = (
    "The output holds a seed or a random generator. If the noise came from it, whoever sees the "
    "output can subtract the noise."
)
_REPEATED = (
    "Two processes drew the same noise, even with every generator that dpaudit could reach seeded "
    "afresh. So the runs are not independent, and bound nothing. Draw each seed from secrets."
)
_UNEVEN = (
    "The event's frequency changed from one batch of runs to another, so the runs are not "
    "independent, and bound nothing. The function may cache answers, draw noise only once, or "
    "spend a budget. Make each call start afresh."
)
_ON_EMPTY = (
    "On an empty data set the function raises or gives no number, so it may take the size as "
    f"public. Only data sets of {ORDINARY} records or more were tried. If their size is public, "
    "say --adjacency replace-one. If the claim is only for large ones, say --min-records N."
)
_TOO_WEAK = (
    "No pair and event came near the claim, so a leak could have been missed, or the function has "
    "more noise than it needs. Give more --seconds, or the worst pair as neighbours."
)


def evidence(
    runner: Runner,
    subject: Subject,
    code: str | None,
    claimed: ClaimSettings,
    options: SearchOptions,
) -> Evidence:
    """`code` is the function's `file.py:name`, if it has one."""
    calls = [Twin(subject.start, index) for index in (0, 1)]
    executor = runner.executor
    twins = game.twins(executor, lambda some: [r for _, r in executor.require(some)], calls)
    each = _cost(runner, twins)
    budget = Budget(options.runs or options.seconds_or_default, executor.width, bool(options.runs))
    if budget.couples(budget.total, each) < FEWEST_RUNS / 2:
        needed = math.ceil(FEWEST_RUNS * each / budget.workers)
        raise AuditError(
            f"seconds: one run takes {each:.2g} s, so the smallest check takes {needed:,} s, and a "
            "useful one ten times that. Give more --seconds, more --workers, or less data."
        )
    search, crafted, doubts = (
        WitnessSearch(Game(runner, claimed), budget, each),
        subject.crafted,
        [],
    )
    if crafted and options.adjacency is None and options.min_records is None:
        trials = search.pilot([(crafted.emptiness(), 2 * FEWEST_COUPLES)])
        if not trials or trials[0].found["second_fails"]:
            search.failures.clear()
            crafted, doubts = dataclasses.replace(crafted, fewest=ORDINARY), [_ON_EMPTY]
    pairs = crafted.pairs() if crafted else subject.pairs()
    search.run(pairs, crafted)
    if not search.attempts:
        raise UserCodeError(next(iter(search.failures.values())))
    shown = max(search.attempts, key=lambda attempt: attempt.epsilon_lower)
    shown = search.attempts[-1] if search.is_decided else shown
    found = _Found(search, shown, subject, options)
    # A pickled function brings its generator's state to every process, seeded or not.
    seeded = {"fixed-seed": _SEEDED} if code and _repeat(twins, "before") else {}
    seeded = seeded or ({"fixed-seed": _SEED_SHOWN} if search.saw_seed else {})
    statuses: dict[str, Status] = dict.fromkeys(PREMISES, "not-checked")
    if seeded:
        statuses["secret-noise"] = "fails" if _SEEDED in seeded.values() else "unsettled"
    is_far = shown.epsilon_lower < (claimed.epsilon or 0) / 3
    is_even = all(attempt.is_even for attempt in search.attempts)
    return Evidence(
        [dataclasses.replace(shown.test, cause=found.cause())],
        "black-box",
        (options.adjacency or "add-remove") if crafted else "given",
        [*_ASSUMPTIONS, found.effort()],
        read=[subject.read] if subject.read else [],
        findings=list(seeded.values()),
        voiding=seeded,
        statuses=statuses if claimed.claim else {},
        tested=("noise", "sensitivity", "other-updates", "preprocessing"),
        powerless=" ".join([*doubts, *found.doubts()]) or None,
        no_bound=_REPEATED if _repeat(twins, "after") else None if is_even else _UNEVEN,
        if_too_small=_TOO_WEAK if is_far else f"It needs more {options.budget_flag}.",
        if_too_weak=_TOO_WEAK,
        gaussian_condition=UNKNOWN_SHAPE,
        witness=found.witness(code),
    )


def _cost(runner: Runner, twins: list[Arrays]) -> float:
    """The seconds of one run. The first estimate is kept, as the whole plan follows from it."""
    if stored := runner.store.load_block("cost"):
        return float(stored["each"])
    runner.store.save_block("cost", {"each": (each := min(float(one["each"]) for one in twins))})
    return each


def _repeat(twins: list[Arrays], key: str) -> bool:
    """Whether two processes gave the same outputs, and those varied too much for chance."""
    size = min(len(one[key]) for one in twins)
    ours, theirs = (one[key][:size] for one in twins)
    counts = [np.unique(ours[start::2], return_counts=True)[1] for start in (0, 1)]
    surprise = sum(float(one @ np.log(one.sum() / one)) for one in counts)
    return surprise > 20 and bool((ours == theirs).all())


@dataclass(frozen=True)
class _Found:
    search: WitnessSearch
    attempt: Attempt
    subject: Subject
    options: SearchOptions

    def effort(self) -> str:
        search = self.search
        words = (
            f"The search tried {len(search.numbers):,} pairs in {search.pilot_runs:,} pilot runs, "
            f"and tested {len(search.attempts)} of their events."
        )
        if search.is_decided or not (epsilon := search.game.claimed.epsilon):
            return words
        rarest = max(search.largest_pilot // events.fewest_hits(epsilon), 1)
        return (
            f"{words} By our estimate it would have missed a leak of twice the claim in an event "
            f"rarer than 1 in {rarest:,}."
        )

    def doubts(self) -> Iterator[str]:
        search = self.search
        for pair, message in list(search.failures.items())[:1]:
            yield f"The function gave no output on one pair: {pair.description}. {message}"
        if search.is_cut_short:
            more = self.options.budget_flag
            yield f"The budget did not allow every pair to be tried. Give more {more}."
        if search.unread:
            yield (
                f"The output holds {listed(search.unread)}, which dpaudit did not read in full. "
                "Return what is published as plain numbers, arrays, tables or text."
            )

    def cause(self) -> str:
        trial, options, words = self.attempt.trial, self.options, []
        if trial.found["is_constant"]:
            words.append(
                "On each of these data sets the function always gave the same output: it has no "
                "noise there, or seeds it in the same way each time."
            )
        if self.subject.crafted and trial.pair.is_outside and not options.bounds:
            words.append("If the claim covers only some values, give them with --bounds.")
        if self.subject.crafted and options.adjacency is None:
            words.append(
                "The claim was read as one about adding or removing a record. If it is about "
                "replacing one, say --adjacency replace-one."
            )
        return " ".join(words)

    def witness(self, code: str | None) -> Witness:
        attempt = self.attempt
        pair, event, definitions = self.subject.shown(
            attempt.trial.pair, attempt.event, self.options.show_data
        )
        runs, first, second = attempt.totals
        return Witness(
            neighbours=pair.description,
            first=pair.first,
            second=pair.second,
            event=event,
            runs=runs,
            frequencies=(first / runs, second / runs),
            code=witness.program(
                pair, event, runs, definitions, code, bool(attempt.trial.found["is_lazy"])
            ),
        )
