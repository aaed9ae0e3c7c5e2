"""The search: pilots narrow the pairs down, and fresh runs test the most promising event.

A scan gives every pair a few runs, which show any gross leak, and screenings propose further pairs.
Successive halving then gives more and more runs to fewer and fewer pairs. An event that looks like
a violation is tested at once.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from dpaudit.blackbox.game import FEWEST_RUNS, Game
from dpaudit.blackbox.searched import events
from dpaudit.blackbox.searched.budget import Budget
from dpaudit.blackbox.searched.calls import Glance, Pilot
from dpaudit.blackbox.searched.counting import Attempt
from dpaudit.blackbox.searched.neighbours import Pair
from dpaudit.blackbox.searched.screenings import Screening, Screenings
from dpaudit.blackbox.searched.trials import Trial
from dpaudit.execution.executor import Failure
from dpaudit.execution.resume import Call, Stale

FEWEST_COUPLES, _SURE_COUPLES = 6, 16
_SCAN_SHARE, _SWEEP_SHARE, _STAGE_SHARE, _EARLY_SHARE = 0.6, 0.2, 0.19, 0.2
_SECONDS_TO_BUILD = 2e-4  # A data set of a screening, for each of its runs.
_STAGES = (1, 4, 16, math.inf)  # Each keeps one pair in so many.
_FIRST_COUPLES, _MOST_COUPLES = 4096, 1 << 18  # Of a pilot: more would not help at an epsilon of 1.
_MOST_COUNTED = 1_000_000  # Couples, within a time budget: `scores.csv` has a row for each run.
_LAST_WEIGHT, _MOST_EARLY = 0.7, 12


def _needed(epsilon: float) -> int:
    """About the couples in which an event that never errs refutes the claim."""
    return int(20 * math.exp(min(epsilon, 30)))


@dataclass
class WitnessSearch:
    game: Game
    budget: Budget
    each: float
    """The seconds of one run on the user's own data."""
    attempts: list[Attempt] = field(default_factory=list)
    numbers: dict[Pair, int] = field(default_factory=dict)
    """The pairs that were tried."""
    failures: dict[Pair, str] = field(default_factory=dict)
    unread: dict[str, None] = field(default_factory=dict)
    is_cut_short: bool = False
    """Whether the budget left a pair or a screening untried."""
    saw_seed: bool = False
    pilot_runs: int = 0
    largest_pilot: int = 0
    """In couples of runs."""
    _spent_early: float = 0.0
    _sweeps: int = 0

    def run(self, pairs: Sequence[Pair], crafted: Screenings | None) -> None:
        trials, copied = self._scan(pairs), []
        if crafted and not self.is_decided:
            copied = self._copied(crafted.marked())
            trials += self._scan([*copied, *self._swept(crafted.screenings())])
        count = len(trials)
        for stage, ratio in enumerate(_STAGES):
            if self.is_decided or not trials:
                return
            ranked = sorted(trials, key=lambda one: -one.merit)
            kept = [one for one in trials if one.pair in copied]
            kept += ranked[: max(2, math.ceil(count / ratio))]
            planned = {one.pair: one for one in kept}
            varied = []
            if crafted and stage in (1, 2):
                lead = ranked[0].pair
                varied = [*self._swept([crafted.around(lead)]), *crafted.variations(lead)]
            planned |= {new: ranked[0] for new in varied if new not in self.numbers}
            trials = self._refined(planned, stage) or kept
            self._attempt_early(trials)
        if trials and not self.is_decided:
            best = self._last(sorted(trials, key=lambda trial: -trial.merit))
            most = self.budget.couples(self.budget.left, best.each_counted)
            most = most if self.budget.in_runs else min(most, _MOST_COUNTED)
            self._attempt(best, _LAST_WEIGHT if self.game.claimed.claim else 1.0, most, True)

    def _last(self, ranked: list[Trial]) -> Trial:
        """The trial whose event gets the remaining runs: a suspect's, or else a common event."""
        best, epsilon = ranked[0], self.game.claimed.epsilon
        is_cleared = any(one.trial is best and one.is_futile for one in self.attempts)
        if epsilon is None or ((best.merit > epsilon or best.is_perfect) and not is_cleared):
            return best
        amount, some = _STAGE_SHARE * self.budget.left, ranked[:2]
        plan = [
            (one.pair, min(self.budget.couples(amount, one.each, len(some)), one.call.couples))
            for one in some
        ]
        found = self.pilot([(pair, max(n, _SURE_COUPLES)) for pair, n in plan], is_bold=False)
        return max(found, key=lambda trial: trial.merit, default=best)

    @property
    def is_decided(self) -> bool:
        return any(not self.game.passes(one.test) for one in self.attempts[-1:])

    @property
    def _patience(self) -> float:
        return math.inf if self.budget.in_runs else self.budget.total / 4

    def _timeout(self, calls: Sequence[Call]) -> float:
        """The seconds after which one of these calls is taken to hang."""
        runs = max((call.trainings for call in calls), default=0)
        expected = runs * (self.each + _SECONDS_TO_BUILD)
        one_run = min(self.game.runner.executor.timeout, 10 + 50 * self.each)
        return one_run + (100 * expected if self.budget.in_runs else 2 * self._patience)

    def pilot(
        self, plan: Sequence[tuple[Pair, int]], label: str = "", is_bold: bool = True
    ) -> list[Trial]:
        """A trial of each pair with so many couples of runs, but for those that hang or crash."""
        patience = self._patience
        calls = [
            Pilot(
                pair, self.numbers.setdefault(pair, len(self.numbers)), couples, is_bold, patience
            )
            for pair, couples in plan
        ]
        trials, seconds, timeout = [], [], self._timeout(calls)
        for call, found in zip(calls, self.game.runner.attempt(calls, label, timeout), strict=True):
            if isinstance(found, Failure):
                self.failures[call.pair] = found.message
                seconds.append(1.0 if found.crashed else timeout)
            else:
                trials.append(Trial(call, found))
                seconds.append(float(found["seconds"]))
                self.saw_seed |= bool(found["holds_seed"])
                self.unread |= dict.fromkeys(filter(None, str(found["unread"]).split(", ")))
        self.pilot_runs += (runs := sum(2 * trial.couples for trial in trials))
        self.largest_pilot = max([self.largest_pilot, *(trial.couples for trial in trials)])
        self.budget.spend(runs, seconds)
        return trials

    def _scan(self, pairs: Sequence[Pair]) -> list[Trial]:
        budget = self.budget
        trials: list[Trial] = []
        couples = budget.couples(0.1 * budget.total, self.each, len(pairs) or 1)
        couples = min(max(couples, FEWEST_COUPLES), _SURE_COUPLES)
        size = 8 if budget.in_runs else budget.workers * (4 if self.each < 0.005 else 2)
        for start in range(0, len(pairs), size):
            self.is_cut_short |= (
                is_late := start > 0 and budget.spent > _SCAN_SHARE * budget.total
            )
            if self.is_decided or is_late:
                break
            found = self.pilot([(pair, couples) for pair in pairs[start : start + size]])
            # So few runs can be told apart by chance.
            unsure = [one for one in found if one.is_perfect and one.couples < _SURE_COUPLES][:2]
            found = [one for one in found if all(one is not other for other in unsure)]
            found = self.pilot([(one.pair, _SURE_COUPLES) for one in unsure]) + found
            self._attempt_early(found)
            trials += found
        return trials

    def _copied(self, screening: Screening) -> list[Pair]:
        """A pair whose record can turn up in the output. It stays in, as that may be rare."""
        meant = dict(zip(screening.seen, screening.meant, strict=True))
        trials = self.pilot([(pair, 4 * _SURE_COUPLES) for pair in meant])
        return [meant[trial.pair] for trial in trials if trial.merit == events.COPIED][:1]

    def _swept(self, screenings: Iterable[Screening]) -> list[Pair]:
        """The pairs that stand out in as many screenings as the budget allows."""
        budget, chosen = self.budget, []
        left = budget.couples(_SWEEP_SHARE * budget.total, self.each + _SECONDS_TO_BUILD)
        for screening in screenings:
            if (left := left - 2 * len(screening.seen)) < 0:
                self.is_cut_short = True
            elif screening.seen:
                chosen.append(screening)
        calls = [
            Glance(screening.seen[0], number, tuple(screening.seen), screening.by_one_feature)
            for number, screening in enumerate(chosen, self._sweeps)
        ]
        self._sweeps += len(calls)
        runner, pairs, seconds = self.game.runner, [], []
        results = runner.attempt(calls, "", self._timeout(calls))
        for screening, found in zip(chosen, results, strict=True):
            if isinstance(found, Failure):
                self.failures[screening.meant[0]] = found.message
                continue
            seconds.append(float(found["seconds"]))
            places = np.argsort(-found["sizes"], kind="stable")[:3]
            pairs += [screening.meant[place] for place in places if found["sizes"][place]]
        self.pilot_runs += (runs := sum(call.trainings for call in calls))
        budget.spend(runs, seconds)
        return [pair for pair in dict.fromkeys(pairs) if pair not in self.numbers]

    def _refined(self, planned: dict[Pair, Trial], stage: int) -> list[Trial]:
        """Larger pilots of the first pairs, as many of them as can have their runs doubled."""
        epsilon = max(self.game.claimed.epsilon or 0, 0.1)
        most = min(int(_FIRST_COUPLES * 4**stage * max(1, epsilon**-2)), _MOST_COUPLES)
        entries = list(planned.items())
        for count in range(len(entries), 0, -1):
            amount = _STAGE_SHARE * self.budget.left
            plan = [
                (pair, min(self.budget.couples(amount, like.each, count), most))
                for pair, like in entries[:count]
            ]
            doubled = [
                (pair, couples)
                for pair, couples in plan
                if couples >= 2 * planned[pair].call.couples
                or (pair not in self.numbers and couples >= _SURE_COUPLES)
            ]
            if len(doubled) >= 0.7 * count:
                others = [
                    like
                    for pair, like in entries
                    if like.pair == pair and pair not in dict(doubled)
                ]
                return self.pilot(doubled, "Searching the pairs") + others
        return []

    def _attempt_early(self, trials: list[Trial]) -> None:
        """Test the best event now if it looks like a violation, on a small part of the level."""
        epsilon, budget = self.game.claimed.epsilon, self.budget
        if epsilon is None or len(self.attempts) >= _MOST_EARLY:
            return
        tested = {one.trial.call.name for one in self.attempts}
        suspects = [
            one
            for one in trials
            if one.merit > epsilon or (one.is_perfect and one.couples >= _SURE_COUPLES)
            if one.call.name not in tested
        ]
        if not suspects:
            return
        best = max(suspects, key=lambda trial: trial.merit)
        needed = _needed(epsilon)
        affordable = budget.couples(
            _EARLY_SHARE * budget.total - self._spent_early, best.each_counted
        )
        if (most := min(8 * max(best.couples, needed), affordable, _MOST_COUNTED)) > needed:
            number, before = len(self.attempts) + 1, budget.spent
            self._attempt(best, (1 - _LAST_WEIGHT) / (number * (number + 1)), most, False)
            self._spent_early += budget.spent - before

    def _attempt(self, trial: Trial, weight: float, most: int, is_last: bool) -> None:
        # Runs that cost nothing make the bound of a violation worth reading.
        cheap = (
            0 if self.budget.in_runs else min(self.budget.couples(0.3, trial.each_counted), 16_000)
        )
        if trial.is_perfect:  # Each couple then costs a load.
            epsilon = self.game.claimed.epsilon
            most = min(most, 4096 if epsilon is None else 8 * _needed(epsilon))
        most = max(most, cheap, FEWEST_RUNS // 2)
        attempt = Attempt(
            self.game, self.budget, trial, self._event(trial), len(self.attempts), weight
        )
        attempt.play(cheap, most, is_last)
        self.attempts.append(attempt)

    def _event(self, trial: Trial) -> str:
        """An event is never stored, so a resumed search learns it again from the same runs."""
        if "_event" in trial.found:
            return str(trial.found["_event"])
        ((_, found),) = self.game.runner.executor.require([trial.call])
        if not trial.call.repeats(trial.found, found):
            raise Stale
        return str(found["_event"])
