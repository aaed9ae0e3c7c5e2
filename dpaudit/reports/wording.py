"""What a result means, in plain words. Every display takes its sentences from here."""

import math
from dataclasses import dataclass

from dpaudit.core.rounding import down, up
from dpaudit.estimators import by_run
from dpaudit.results.schema import (
    DECLARED,
    GAUSSIAN_CONDITION,
    STANDARDISED,
    Collection,
    Estimate,
    Outcome,
    Upper,
)

ACCOUNTANT_NAMES = {
    "gaussian": "exact Gaussian",
    "pld": "PLD",
    "renyi": "Rényi DP",
    "allocation_pld": "allocation PLD (dpaudit's own reduction)",
    "monte_carlo": "Monte Carlo estimate",
    "linear_final_model": "linear last-iterate heuristic",
    "exact_landscape": "this landscape's exact epsilon",
    "aggregate": "aggregate observer",
    "local": "local observer",
    "hidden_state": "hidden state (dpaudit's own)",
}

_AT_THAT_NOISE = "epsilon_at_apparent_noise"
_ALSO_SEEN = {
    "known-directions": ", with their directions known,",
    "transcript": ", with every step seen,",
}


@dataclass(frozen=True)
class Row:
    name: str
    value: str
    note: str = ""


def accountant(name: str) -> str:
    return ACCOUNTANT_NAMES.get(name, name.replace("_", " "))


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def title(result: Outcome | Collection) -> str:
    return {
        "violated": "Violated: the privacy claim is false",
        "consistent": "Consistent: no violation was found",
        "inconclusive": "Inconclusive: this audit could not settle the claim",
        None: "No claim was tested",
    }[result.verdict]


def explanation(result: Outcome | Collection) -> str:
    if isinstance(result, Collection):
        return _of_collection(result)
    claim, proven = result.claim, _proven(result)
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
        return f"{words} {_power(result)} {proven}".strip()
    return f"{words} {result.cause or _power(result)} {proven}".strip()


def what_was_read(result: Outcome | Collection) -> list[str]:
    outcomes = result.points if isinstance(result, Collection) else [result]
    return list(dict.fromkeys(f"Read {words}" for one in outcomes for words in one.read))


def has_bounds(result: Outcome) -> bool:
    """Whether the audit had canaries with coins. A gauge alone bounds no epsilon."""
    return result.canaries > 0


def is_inspection(result: Outcome) -> bool:
    """Whether the audit watched a script from the inside."""
    return not has_bounds(result) and result.gauge is None


def _by_attack(result: Outcome) -> bool:
    return has_bounds(result) and result.gauge is None


def _proven(result: Outcome) -> str:
    if is_inspection(result):
        return ""
    if not has_bounds(result):
        return "The gauge measures the noise, and gives no lower bound on epsilon."
    return (
        f"With {percent(result.confidence)} confidence, epsilon is at least "
        f"{down(result.epsilon_lower)} at delta {result.delta:g}."
    )


def _models(result: Outcome) -> str:
    count = result.models
    return f"{count:,} models" if count > 1 else "one model"


def _power(result: Outcome) -> str:
    share = math.floor(100 * (result.detectable_noise_ratio or 0))
    if share == 0:
        return "By our estimate it would have missed even a very large shortfall in noise."
    return (
        f"We estimate that it would catch training with only {share}% of the claimed noise, four "
        "times in five."
    )


def _of_collection(result: Collection) -> str:
    count = len(result.points)
    if result.verdict is None:
        return f"These {count} audits give lower bounds only."
    covered = f"One false-alarm level of {percent(result.false_alarm)} covers all {count} audits."
    if result.verdict == "violated":
        return f"At least one attack did better than its claim allows. {covered}"
    if result.verdict == "consistent":
        return f"No claim was refuted, which is no proof of privacy. {covered}"
    open_points = sum(point.verdict not in ("consistent", None) for point in result.points)
    return f"No claim was refuted, but {open_points} of the audits settled too little. {covered}"


def lower_rows(result: Outcome) -> list[Row]:
    classical = result.clopper_pearson
    hits, alarms = classical.true_positives, classical.false_positives
    counts = (
        f"TPR {classical.tpr:.4f} ({hits}/{hits + classical.false_negatives}), "
        f"FPR {classical.fpr:.4f} ({alarms}/{alarms + classical.true_negatives})"
    )
    if classical.threshold is not None:
        counts += f", {classical.rule.replace('threshold', f'{classical.threshold:.4g}')}"
    assumes = "assumes only independent runs"
    if result.canaries > 1 or result.auc is None:
        assumes = "by Steinke et al.; assumes only a fair coin for each canary"
        if by_run.suits(result.models, result.canaries):
            assumes = "assumes only independent runs, and a fair coin for each canary"
        counts = f"on one canary per model: {counts}" if result.models > 1 else "needs many models"
    by_counts = down(result.epsilon_clopper_pearson) if result.models > 1 else "-"
    return [
        Row("Lower bound on epsilon", down(result.epsilon_lower), assumes),
        Row("  by Clopper-Pearson", by_counts, counts),
        Row("  ceiling", down(result.epsilon_ceiling), "what a perfect attack would have shown"),
        Row("Lower bound on Gaussian-DP mu", down(result.mu_lower)),
        Row("  as epsilon", down(result.epsilon_gaussian), result.epsilon_gaussian_condition),
    ]


def upper_rows(upper: Upper, as_claimed: bool = False) -> list[Row]:
    if upper.epsilon_upper is None:
        return []
    most_used = upper.epsilon_upper_most_used
    whose = "the tightest accountant" + ("" if most_used is None else ", for the audited record")
    whose += ", if the training is as claimed" * (as_claimed or DECLARED in upper.warnings)
    rows = [Row("Upper bound on epsilon", up(upper.epsilon_upper), whose)]
    rows += [Row(f"  {accountant(name)}", up(value)) for name, value in upper.upper_bounds.items()]
    if most_used is not None:
        covers = "what covers every record"
        if STANDARDISED in upper.warnings:
            covers += ", only if the features' statistics are public"
        rows.append(Row("  for the most-used record", up(most_used), covers))
    for name, value in upper.heuristics.items():
        note, words = "a heuristic, not a bound", accountant(name)
        if name == "exact_landscape":
            note = "computed on a grid, for this pair of worlds alone; not a bound"
        if interval := upper.heuristic_intervals.get(name):
            note = "not a bound; 99% interval {:.3f} to {:.3f}".format(*interval)
        rows.append(Row(words[0].upper() + words[1:], f"{value:.3f}", note))
    return rows


def _estimate_row(estimate: Estimate) -> Row:
    if estimate.interval is None:
        return Row(estimate.name, down(estimate.value), estimate.condition)
    low, high = estimate.interval
    return Row(
        estimate.name, f"{estimate.value:.3f}", f"{down(low)} to {up(high)}: {estimate.condition}"
    )


def noise_rows(result: Outcome) -> list[Row]:
    """The noise as claimed and as measured, and the gauge's reading behind it."""
    noise, interval, found = result.apparent_noise_multiplier, result.apparent_noise_interval, []
    if noise is not None or interval is not None:
        if result.claim and result.claim.noise_multiplier is not None:
            found.append(Row("Claimed noise multiplier", f"{result.claim.noise_multiplier:.3f}"))
        note = "an estimate, if the sampling rate and steps are as claimed"
        if is_inspection(result):
            note = "an estimate, from the noise that was added to the clipped sums"
        if interval is not None:
            note = f"{down(interval[0])} to {up(interval[1])}: {note}"
        found.append(
            Row("Apparent noise multiplier", "-" if noise is None else f"{noise:.3f}", note)
        )
    if at_that_noise := result.estimates.get(_AT_THAT_NOISE):
        found.append(_estimate_row(at_that_noise))
    if gauge := result.gauge:
        note = f"of {gauge.runs * gauge.weights:,}"
        if gauge.allowed is not None:
            note += f"; more than {gauge.allowed:,} would refute the claim"
        found.append(Row("Gauge weights on their own side", f"{gauge.agreeing:,}", note))
    return found


def rows(result: Outcome) -> list[Row]:
    found = noise_rows(result) + (lower_rows(result) if has_bounds(result) else [])
    found += upper_rows(result, as_claimed=result.recipe is None)
    found += [_estimate_row(e) for key, e in result.estimates.items() if key != _AT_THAT_NOISE]
    if accuracy := result.accuracy:
        where = "held-out" if accuracy.held_out else "training"
        note = f"mean on {where} records; the commonest class gives {accuracy.majority:.1%}"
        found.append(Row("Accuracy", f"{accuracy.mean:.1%}", note))
    return found


POINT_COLUMNS = ("Audit", "Verdict", "Lower", "Gaussian*", "Upper", "Accuracy")
POINT_NOTE = (
    "The columns are bounds on epsilon, and each lower bound holds on its own, not jointly. "
    f"*It is {GAUSSIAN_CONDITION}."
)


PROBE_COLUMNS = ("Probe", "Outcome", "Runs", "AUC", "p-value")


def probe_rows(result: Outcome) -> list[tuple[str, ...]]:
    return [
        (
            p.name,
            "FAILED" if p.failed else "no violation",
            f"{p.runs:,}",
            "-" if p.auc is None else f"{p.auc:.4f}",
            f"{p.p_value:.2g}",
        )
        for p in result.probes
    ]


INSPECTION_COLUMNS = ("Premise", "Claimed", "Observed", "Holds")


def inspection_rows(result: Outcome) -> list[tuple[str, ...]]:
    def shown(value: object) -> str:
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    return [
        (one.name, shown(one.claimed), shown(one.observed), "yes" if one.holds else "NO")
        for one in result.inspections
    ]


def label(swept: dict[str, object]) -> str:
    return ", ".join(
        str(value) if key == "case" else f"{key.rpartition('.')[2]} = {value}"
        for key, value in swept.items()
    )


def point_rows(result: Collection) -> list[tuple[str, ...]]:
    return [
        (
            label(point.swept),
            point.verdict or "no claim",
            down(point.epsilon_lower) if has_bounds(point) else "-",
            down(point.epsilon_gaussian) if has_bounds(point) else "-",
            "-" if point.epsilon_upper is None else up(point.epsilon_upper),
            f"{point.accuracy.mean:.1%}" if point.accuracy else "-",
        )
        for point in result.points
    ]
