"""What a result means, in plain words. Every display takes its sentences from here."""

import math
from collections.abc import Mapping
from typing import Any

from dpaudit.core.rounding import down, up
from dpaudit.results.schema import (
    BLACK_BOX,
    DECLARED,
    POWERLESS,
    Collection,
    Outcome,
)

ACCOUNTANT_NAMES = {
    "gaussian": "exact Gaussian",
    "pld": "PLD",
    "renyi": "Rényi DP",
    "mixture": "PLD of a mixture of Gaussians",
    "allocation_pld": "allocation PLD (dpaudit's own reduction)",
    "monte_carlo": "Monte Carlo estimate",
    "certified_monte_carlo": "certified Monte Carlo",
    "linear_final_model": "linear last-iterate heuristic",
    "exact_landscape": "this landscape's exact epsilon",
    "aggregate": "aggregate observer",
    "local": "local observer",
    "hidden_state": "hidden state (dpaudit's own)",
}

_FOR = {
    "add-remove": " for adding or removing a record",
    "replace-one": " for replacing a record",
    "given": " for the given neighbours",
}
_ALSO_SEEN = {
    "known-directions": ", with their directions known,",
    "transcript": ", with every step seen,",
}


def accountant(name: str) -> str:
    return ACCOUNTANT_NAMES.get(name, name.replace("_", " "))


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def title(result: Any) -> str:
    return {
        "violated": "Violated: the privacy claim is false",
        "consistent": "Consistent: no violation was found",
        "inconclusive": "Inconclusive: this audit could not settle the claim",
        None: "No claim was tested",
    }[result.verdict]


def explanation(result: Outcome | Collection) -> str:
    if isinstance(result, Collection):
        return _of_collection(result)
    words = [_of_outcome(result)]
    if result.gauge and not result.probes:
        words.append("Only the gauge's own tensor was measured, and not the model's other tensors.")
    if result.unit != "record":
        words.append(f"The privacy unit is one {result.unit}.")
    if result.accepted:
        words.append(f"Accepted: {', '.join(result.accepted)}.")
    if unchecked := [name for name, status in result.premises.items() if status == "not-checked"]:
        words.append(f"Not checked: {', '.join(unchecked)}.")
    return " ".join(words)


def _of_paired_runs(result: Outcome) -> str:
    runs, claim = f"{result.models} runs of the script", result.claim
    if claim is None:
        if result.epsilon_upper is None:
            return f"{runs} could not explain its weights by noised sums, so they give no epsilon."
        observed = {one.name: one.observed for one in result.inspections}
        rate = observed["sampling rate"]
        law = f"Poisson sampling at the rate {rate if isinstance(rate, str) else f'{rate:.4g}'}"
        return (
            f"{runs} measured {observed['steps']:,} noised steps, with a noise multiplier of "
            f"{result.apparent_noise_multiplier:.4g} and "
            f"{law if observed['sampling'] == 'Poisson' else 'no amplification by sampling'}. That "
            f"mechanism has an epsilon of at most {up(result.epsilon_upper)} at delta "
            f"{result.delta:g}."
        )
    stated = claim.description.replace("the privacy curve of", "Poisson DP-SGD with")
    stated += f" (epsilon {up(claim.epsilon)})" * (claim.kind == "curve")
    if result.verdict == "consistent":
        return (
            f"In {runs}, the weights depended on the data only through noised sums, as in "
            f"{stated}. This is no proof of privacy: other data may take other paths."
        )
    verb = "refuted" if result.verdict == "violated" else "did not settle"
    return f"{result.cause} So {runs} {verb} {stated}."


def _of_black_box(result: Outcome) -> str:
    claim, proven = result.claim, _proven(result)
    if result.witness is None:
        return proven
    if claim is None:
        return f"{proven} A lower bound can expose leakage, but never shows that there is none."
    stated, runs = f"{claim.description}{_FOR[result.adjacency or '']}", _models(result)
    if result.verdict == "violated":
        words = (
            f"In {runs}, an event's frequencies on two neighbouring data sets differed by more "
            f"than is possible under {stated}. If the claim were true, that would happen in at "
            f"most {percent(result.false_alarm)} of audits."
        )
        return " ".join(filter(None, [words, proven, result.cause]))
    words = f"The strongest event that the search found did not refute {stated}, in {runs}."
    if result.verdict == "consistent":
        words += " This is no proof of privacy: other data or other events may leak more."
    return f"{words} {result.cause or _power(result)} {proven}"


def witness(result: Outcome) -> list[tuple[str, str]]:
    """The pair and the event behind a black-box bound, as headings with their words."""
    if (found := result.witness) is None:
        return []
    first, second = (f"{share:.4g}" for share in found.frequencies)
    return [
        ("Neighbours", found.neighbours),
        ("Event", found.event),
        (
            "Frequencies",
            f"{first} on the first data set and {second} on the second, of {found.runs:,} each",
        ),
    ]


def _of_outcome(result: Outcome) -> str:
    claim, proven = result.claim, _proven(result)
    if result.threat_model == BLACK_BOX:
        return _of_black_box(result)
    if result.no_bound:
        return f"The attack told members from non-members with an AUC of {result.auc:.3f}. {proven}"
    if result.method == "paired-runs":
        return _of_paired_runs(result)
    if claim is None:
        caveat = "A lower bound can expose leakage, but never shows that there is none."
        return f"{proven} {caveat}" if has_bounds(result) else proven
    stated = claim.description
    if claim.kind == "curve":
        stated += f" (epsilon {up(claim.epsilon)})"
    attack = f"The attack on {_models(result)}{_ALSO_SEEN.get(result.threat_model, '')}"
    if result.gauge:
        attack = "The probes" if result.probes else f"The gauge in {_models(result)}"
        stated = stated.replace("the privacy curve of", "Poisson DP-SGD with")
    if is_inspection(result):
        attack = "The inspections of " + (
            "one run" if result.models == 1 else f"{result.models} runs"
        )
    if result.verdict == "violated" and (result.p_value or 0) > result.false_alarm:
        attack = "Paired runs of the code" if result.probes else attack
        return " ".join(filter(None, [f"{attack} refuted {stated}.", result.cause, proven]))
    if result.verdict == "violated":
        words = (
            f"{attack} showed more than is possible under {stated}. If the claim were true, that "
            f"would happen in at most {percent(result.false_alarm)} of audits."
        )
        if result.epsilon_lower <= claim.epsilon and claim.kind == "curve" and _by_attack(result):
            words += (
                " The claim fails at error rates that can be measured, although the epsilon at "
                "this delta rests on events too rare to refute directly."
            )
        return " ".join(filter(None, [words, result.cause, proven]))
    words = f"{attack} did not refute {stated}."
    if result.verdict == "consistent":
        words += " This is no proof of privacy: another attack may do better."
        return " ".join(filter(None, [words, _missed(result), _power(result), proven]))
    return f"{words} {result.cause or _power(result)} {proven}".strip()


def what_was_read(result: Outcome | Collection) -> list[str]:
    outcomes = result.points if isinstance(result, Collection) else [result]
    return list(dict.fromkeys(f"Read {words}" for one in outcomes for words in one.read))


def has_bounds(result: Outcome) -> bool:
    """Whether the audit had canaries with coins. A gauge alone bounds no epsilon."""
    return result.canaries > 0 and not result.no_bound


def shows_gaussian(result: Outcome) -> bool:
    return has_bounds(result) and result.epsilon_gaussian_applies


def is_inspection(result: Outcome) -> bool:
    """Whether the audit watched a script from the inside."""
    return result.method != "attack"


def is_assumed(result: Outcome) -> bool:
    """Whether its upper bound holds only if the training is as claimed."""
    return result.kind != "run" or DECLARED in result.warnings


def spares_a_record(result: Outcome) -> bool:
    """Whether some other record has a larger upper bound than the audited one."""
    return (result.epsilon_upper_most_used or 0) > (result.epsilon_upper or 0)


def _by_attack(result: Outcome) -> bool:
    return has_bounds(result) and result.gauge is None


def _proven(result: Outcome) -> str:
    if is_inspection(result):
        return ""
    if result.no_bound:
        return result.no_bound
    if not has_bounds(result):
        return "The gauge measures the noise, and gives no lower bound on epsilon."
    return (
        f"With {percent(result.confidence)} confidence, epsilon is at least "
        f"{down(result.epsilon_lower)} at delta {result.delta:g}."
    )


def _models(result: Outcome) -> str:
    count = result.models
    if result.threat_model == BLACK_BOX:
        return f"{count:,} counted runs"
    return f"{count:,} models" if count > 1 else "one model"


def _power(result: Outcome) -> str:
    share = math.floor(100 * (result.detectable_noise_ratio or 0))
    if share == 0:
        return POWERLESS
    if result.noise_is_measured:
        return f"Paired runs measured the noise, and would detect {100 - share}% too little."
    condition = f", if {result.power_condition}" if result.power_condition else ""
    if result.threat_model == BLACK_BOX:
        return (
            f"We estimate that it would refute the claim, four times in five, if the function had "
            f"only {share}% of its present noise."
        )
    return (
        f"We estimate that it would catch training with only {share}% of the claimed noise, four "
        f"times in five{condition}."
    )


def _missed(result: Outcome) -> str:
    """Why a claim can stand beside an interval that leaves it out."""
    claimed = result.claim and result.claim.noise_multiplier
    low, high = result.apparent_noise_interval or (0, math.inf)
    if not claimed or result.noise_is_measured or low <= claimed <= high:
        return ""
    chance = f"Such an interval misses in {percent(1 - result.confidence)} of audits by chance"
    if high < claimed:
        return (
            f"The noise's interval lies below the claim. {chance}, and at the false-alarm level it "
            "holds the claim."
        )
    return (
        f"The noise's interval lies above the claim. {chance}. Or there is extra noise, or "
        "something weakens the canaries, such as per-layer clipping, which could hide a shortfall."
    )


def _of_collection(result: Collection) -> str:
    count = len(result.points)
    if result.verdict is None:
        return f"These {count} audits give lower bounds only."
    covered = f"One false-alarm level of {percent(result.false_alarm)} covers all {count} audits."
    if result.verdict == "violated":
        return f"At least one claim was refuted. {covered}"
    if result.verdict == "consistent":
        return f"No claim was refuted, which is no proof of privacy. {covered}"
    open_points = sum(point.verdict not in ("consistent", None) for point in result.points)
    return f"No claim was refuted, but {open_points} of the audits settled too little. {covered}"


def gap(result: Outcome) -> str:
    """What the distance between the bounds is made of, if that can be estimated."""
    lower, best, upper = result.epsilon_lower, result.epsilon_attainable, result.epsilon_upper
    if best is None or upper is None or not lower < upper < math.inf:
        return ""
    if result.verdict == "violated" and is_assumed(result):  # That upper bound was just refuted.
        return ""
    sample = (
        _models(result)
        if result.canaries == 1
        else f"{result.members + result.non_members:,} canaries"
    )
    words = (
        f"The bounds are {upper - lower:.2f} apart. By our estimate, even the best attack would "
        f"prove only about {best:.2f} from {sample}, on average, if the upper bound were exact."
    )
    if lower >= best:
        return f"{words} This attack did as well, so the audit's size could explain the whole gap."
    return (
        f"{words} So the audit's size could explain {upper - best:.2f} of the gap. The other "
        f"{best - lower:.2f} is a weaker attack, chance, or a loose upper bound, which would "
        "account for part of the first figure too."
    )


def setting(key: str) -> str:
    """A recipe's dotted key in words, such as "noise multiplier" or "adversary"."""
    return key.removesuffix(".name").rpartition(".")[2].replace("_", " ")


def label(swept: Mapping[str, object]) -> str:
    """A sweep's point in words. A name needs no key before it."""
    return ", ".join(
        str(value) if key == "case" or key.endswith(".name") else f"{setting(key)} = {value}"
        for key, value in swept.items()
    )
