"""The words that every route has, and those that its audits share."""

import abc
import math
from dataclasses import dataclass
from typing import ClassVar

from dpaudit.core.rounding import down, up
from dpaudit.reports.wording import described, has_bounds, percent
from dpaudit.results.schema import POWERLESS, Outcome

BEFORE_TRAINING = "Preprocessing, tuning and model selection on private data."
STRONGER = "Other records, and stronger attacks than this one."
UNDER_A_SCHEDULE = "Under a schedule, both figures are for the least noisy steps."
ONLY_LOWER = "A lower bound can expose leakage, but never shows that there is none."


@dataclass(frozen=True)
class Scope:
    """What an audit tested and what it did not, in a few lines each, for a reviewer."""

    tested: list[str]
    untested: list[str]


class Text(abc.ABC):
    @abc.abstractmethod
    def explanation(self) -> str:
        """The paragraph under the verdict."""

    @abc.abstractmethod
    def scope(self) -> Scope: ...


@dataclass(frozen=True)
class AuditText(Text):
    """One audit. As it stands, this is an attack on trained models."""

    result: Outcome

    name: ClassVar[str]
    """The route, as a statement calls it."""
    watches: ClassVar = False
    """Whether it watches training from the inside. Its upper bound is then for what it saw."""

    def explanation(self) -> str:
        result, words = self.result, [self.finding()]
        if result.unit != "record":
            words.append(f"The privacy unit is one {result.unit}.")
        if result.accepted:
            words.append(f"Accepted: {', '.join(result.accepted)}.")
        if unchecked := [name for name, is_ in result.premises.items() if is_ == "not-checked"]:
            words.append(f"Not checked: {', '.join(unchecked)}.")
        return " ".join(words)

    def finding(self) -> str:
        """What was found, before the conditions that every route states alike."""
        result, proven = self.result, self.proven()
        if result.no_bound:
            words = f"The attack told members from non-members with an AUC of {result.auc:.3f}."
            return f"{words} {result.no_bound}"
        if result.claim is None:
            return f"{proven} {ONLY_LOWER}" if has_bounds(result) else proven
        if result.verdict == "violated":
            return joined(self.refutation(), result.cause, proven)
        words = f"{self.subject()} did not refute {self.claim()}."
        if result.verdict == "consistent":
            words += " This is no proof of privacy: another attack may do better."
            return joined(words, self._missed(), self.power(), proven)
        return joined(words, result.cause or self.power(), proven)

    def noise_caption(self) -> str:
        if self.result.noise_is_measured:
            return (
                "A paired run leaves one record out of a batch, and measures how far that step's "
                "sum moves, in units of its noise. One over the largest such shift is the noise "
                f"multiplier. {UNDER_A_SCHEDULE}"
            )
        return (
            "The canaries push the model by a known amount, and the noise moves it too. Their "
            "ratio gives the noise multiplier that the training appears to have. It reads high if "
            "steps are unequal or other randomness enters, so it can show too little noise, but "
            "cannot confirm enough."
        )

    def subject(self) -> str:
        """What did the testing, to begin a sentence."""
        return f"The attack on {self.models()}"

    def models(self) -> str:
        return f"{self.result.models:,} models" if self.result.models > 1 else "one model"

    def claim(self) -> str:
        claim = self.result.claim
        assert claim is not None
        return described(claim) + f" (epsilon {up(claim.epsilon)})" * (claim.kind == "curve")

    def refutation(self) -> str:
        result, claim = self.result, self.result.claim
        words = f"{self.subject()} showed more than is possible under {self.claim()}. "
        words += self.by_chance()
        is_curve = claim and claim.kind == "curve" and result.epsilon_lower <= claim.epsilon
        if is_curve and has_bounds(result) and result.gauge is None:
            words += (
                " The claim fails at error rates that can be measured, although the epsilon at "
                "this delta rests on events too rare to refute directly."
            )
        return words

    def by_chance(self) -> str:
        level = percent(self.result.false_alarm)
        return f"If the claim were true, that would happen in at most {level} of audits."

    def proven(self) -> str:
        result = self.result
        if result.no_bound:
            return result.no_bound
        if not has_bounds(result):
            return "The gauge measures the noise, and gives no lower bound on epsilon."
        return (
            f"With {percent(result.confidence)} confidence, epsilon is at least "
            f"{down(result.epsilon_lower)} at delta {result.delta:g}."
        )

    def power(self) -> str:
        result = self.result
        if not (share := math.floor(100 * (result.detectable_noise_ratio or 0))):
            return POWERLESS
        return self.detects(100 - share)

    def detects(self, shortfall: int) -> str:
        """The power against noise that is this many percent too small."""
        condition = f", if {self.result.power_condition}" if self.result.power_condition else ""
        return (
            f"We estimate that it would detect noise that is {shortfall}% too small, four times "
            f"in five{condition}."
        )

    def _missed(self) -> str:
        """Why a claim can stand beside an interval that leaves it out."""
        result = self.result
        claimed = result.claim and result.claim.noise_multiplier
        low, high = result.apparent_noise_interval or (0, math.inf)
        if not claimed or result.noise_is_measured or low <= claimed <= high:
            return ""
        chance = f"Such an interval misses in {percent(1 - result.confidence)} of audits by chance"
        if high < claimed:
            return (
                f"The noise's interval lies below the claim. {chance}, and at the false-alarm "
                "level it holds the claim."
            )
        return (
            f"The noise's interval lies above the claim. {chance}. Or there is extra noise, or "
            "something weakens the canaries, such as per-layer clipping, which could hide a "
            "shortfall."
        )


def joined(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))
