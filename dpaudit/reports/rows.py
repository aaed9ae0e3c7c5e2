"""A result's tables, as rows of text for the terminal and the page."""

from dataclasses import dataclass, replace

from dpaudit.core.rounding import down, up
from dpaudit.estimators import by_run
from dpaudit.reports import routes
from dpaudit.reports.wording import (
    accountant,
    has_bounds,
    is_assumed,
    percent,
    setting,
    shows_gaussian,
    spares_a_record,
)
from dpaudit.results.schema import (
    GAUSSIAN_CONDITION,
    AccountedEvent,
    Collection,
    Estimate,
    Outcome,
    Upper,
)

_AT_THAT_NOISE = "epsilon_at_apparent_noise"
_AS_IF_GAUSSIAN = ("xiang_epsilon", "cosine_epsilon")
_AS_IT_RAN = "for the steps that ran, if the premises hold"
_NO_TARGET = "the limit of this sample's size, whatever the mechanism; not a target"


@dataclass(frozen=True)
class Comparison:
    """A quantity as it is claimed and as the audit found it."""

    name: str
    claimed: str
    found: str
    note: str = ""


@dataclass(frozen=True)
class Row:
    name: str
    value: str
    note: str = ""


class FailedRow(tuple[str, ...]):
    """The cells of a table's row that a page marks in red."""

    has_failed = True


def table_row(*cells: str, failed: bool) -> tuple[str, ...]:
    return FailedRow(cells) if failed else cells


def comparisons(result: Outcome) -> list[Comparison]:
    """The few figures that a verdict rests on, with the noise first if it was measured."""
    found, claim, sure = noise(result), result.claim, percent(result.confidence)
    name, stated = f"Epsilon at delta {result.delta:g}", up(claim.epsilon) if claim else "-"
    if has_bounds(result):
        least = f"at least {down(result.epsilon_lower)}"
        found.append(Comparison(name, stated, least, f"at {sure} confidence"))
        if shows_gaussian(result):
            figure = down(result.epsilon_gaussian)
            found.append(Comparison("  as if Gaussian", "", figure, GAUSSIAN_CONDITION))
    elif at_that_noise := result.estimates.get(_AT_THAT_NOISE):
        found.append(
            Comparison(
                name,
                stated,
                _with_interval(at_that_noise),
                f"at that noise; {at_that_noise.condition}",
            )
        )
    elif routes.of(result).watches and result.epsilon_upper is not None:
        found.append(Comparison(name, stated, up(result.epsilon_upper), _AS_IT_RAN))
    else:
        found.append(Comparison(name, stated, "-", "not measured"))
    upper = result.epsilon_upper
    if upper is not None and up(upper) != stated and not routes.of(result).watches:
        note = "an upper bound, by " + _whose(result, is_assumed(result))
        found.append(Comparison("  by the accountant", "", f"at most {up(upper)}", note))
    if (auc := result.estimates.get("auc")) and result.gauge is None:
        allowed = "-" if result.auc_allowed is None else f"at most {up(result.auc_allowed)}"
        found.append(
            Comparison(
                "The attack's AUC",
                allowed,
                _with_interval(auc),
                f"{sure} interval; {auc.condition}",
            )
        )
    return [*found, Comparison("Privacy unit", f"one {result.unit}", "")]


def noise(result: Outcome) -> list[Comparison]:
    """The noise multiplier's row, if the audit has one."""
    value, interval = result.apparent_noise_multiplier, result.apparent_noise_interval
    if value is None and interval is None:
        return []
    claimed = result.claim and result.claim.noise_multiplier
    measured, note = "-" if value is None else f"{value:.3f}", "an estimate"
    if interval is not None:
        ends = f"{down(interval[0])} to {up(interval[1])}"
        measured = ends if value is None else f"{measured} ({ends})"
        note = f"{percent(result.confidence)} interval; {note}"
    if result.noise_is_measured:
        measured = "-" if value is None else f"{value:.4f}"
        note = "measured, in the least noisy step"
    elif routes.of(result).watches:
        note += ", from the noise that was added to the clipped sums"
    else:
        note += ", if the sampling rate and steps are as claimed"
        note += f", and {result.power_condition}" if result.power_condition else ""
    return [
        Comparison("Noise multiplier", "-" if claimed is None else f"{claimed:.3f}", measured, note)
    ]


def _with_interval(estimate: Estimate) -> str:
    assert estimate.interval is not None
    return f"{estimate.value:.3f} ({down(estimate.interval[0])} to {up(estimate.interval[1])})"


def significance(result: Outcome | Collection) -> str:
    """The p-value beside its level, or nothing if no claim was tested."""
    if result.p_value is None:
        return ""
    if result.verdict == "violated" and result.p_value > result.false_alarm:
        return "The claim is refuted by a repeated measurement, which needs no statistical test."
    shown = "below 1e-300" if result.p_value < 1e-300 else f"{result.p_value:.2g}"
    return (
        f"The p-value is {shown}, corrected for every test that was made. A claim is refuted at "
        f"{result.false_alarm:g} or less."
    )


def further(result: Outcome) -> list[Row]:
    """All the figures that `comparisons` leaves out, and the bounds in more detail."""
    found = []
    if gauge := result.gauge:
        if gauge.winnings is not None:
            note = "how well its secret signs were guessed"
            if gauge.winnings_allowed is not None:
                note += f"; {up(gauge.winnings_allowed, 1)} would refute the claim"
            found.append(Row("Evidence from the gauge, in nats", down(gauge.winnings, 1), note))
        note = f"of {gauge.runs * gauge.weights:,}"
        if gauge.allowed is not None:
            note += f"; more than {gauge.allowed:,} would refute the claim"
        found.append(Row("Gauge weights that match their sign", f"{gauge.agreeing:,}", note))
    estimates = dict(result.estimates)
    if has_bounds(result):
        found += _lower_rows(result)
    else:
        estimates.pop(_AT_THAT_NOISE, None)
    if result.gauge is None:
        estimates.pop("auc", None)
    if not shows_gaussian(result):
        estimates = {key: one for key, one in estimates.items() if key not in _AS_IF_GAUSSIAN}
    bounds = upper_rows(result, is_assumed(result))
    if bounds and routes.of(result).watches:
        bounds[0] = replace(bounds[0], note=_AS_IT_RAN)
    found += bounds
    found += map(_estimate_row, estimates.values())
    if accuracy := result.accuracy:
        where = "held-out" if accuracy.held_out else "training"
        note = f"mean on {where} records; the commonest class gives {accuracy.majority:.1%}"
        found.append(Row("Accuracy", f"{accuracy.mean:.1%}", note))
    return found


def _whose(upper: Upper, as_claimed: bool) -> str:
    words = "the tightest accountant"
    if upper.epsilon_upper_most_used is not None:
        words += ", for the audited record"
    if as_claimed or "declared-event" in upper.upper_conditions:
        words += ", if the training is as claimed"
    return words


def _lower_rows(result: Outcome) -> list[Row]:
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
        Row("  had the attack never erred", down(result.epsilon_ceiling), _NO_TARGET),
        Row("Lower bound on Gaussian-DP mu", down(result.mu_lower)),
    ]


def upper_rows(upper: Upper, as_claimed: bool = False) -> list[Row]:
    if upper.epsilon_upper is None:
        return []
    most_used = upper.epsilon_upper_most_used
    rows = [Row("Upper bound on epsilon", up(upper.epsilon_upper), _whose(upper, as_claimed))]
    rows += [Row(f"  {accountant(name)}", up(value)) for name, value in upper.upper_bounds.items()]
    if most_used is not None:
        covers = "what covers every record"
        if "public-statistics" in upper.upper_conditions:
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


def account_rows(found: AccountedEvent) -> list[Row]:
    rows = upper_rows(found)
    if found.epsilon_replace_one is not None:
        note = "an upper bound if a record is replaced, and not added or removed"
        rows.append(Row("Replace-one epsilon", up(found.epsilon_replace_one), note))
    if found.mu_upper is not None and found.mu_error is not None:
        note = f"an upper bound, which understates error rates by at most {up(found.mu_error)}"
        rows.append(Row("Gaussian-DP mu", up(found.mu_upper), note))
    return rows


def _estimate_row(estimate: Estimate) -> Row:
    if estimate.interval is None:
        return Row(estimate.name, down(estimate.value), estimate.condition)
    low, high = estimate.interval
    return Row(
        estimate.name, f"{estimate.value:.3f}", f"{down(low)} to {up(high)}: {estimate.condition}"
    )


PROBE_COLUMNS = ("Probe", "Outcome", "Runs", "AUC", "p-value")


def probe_rows(result: Outcome) -> list[tuple[str, ...]]:
    return [
        table_row(
            p.name,
            "FAILED" if p.failed else "no violation",
            f"{p.runs:,}",
            "-" if p.auc is None else f"{p.auc:.4f}",
            f"{p.p_value:.2g}",
            failed=p.failed,
        )
        for p in result.probes
    ]


PREMISE_COLUMNS = ("Premise", "Status", "What the accountant assumes")
ASSUMED = {
    "noise": "Every release has the claimed noise, drawn afresh",
    "sensitivity": "One record moves a sum by at most the clip norm",
    "sampling": "Batches are drawn as accounted",
    "steps": "There are no more releases than accounted",
    "other-updates": "The data reach the weights in no other way",
    "preprocessing": "One record does not change the others before training",
    "secret-noise": "Nobody can reproduce the noise",
}


def premise_rows(result: Outcome) -> list[tuple[str, ...]]:
    return [
        table_row(name, status, ASSUMED.get(name, ""), failed=status == "fails")
        for name, status in result.premises.items()
    ]


INSPECTION_COLUMNS = ("Quantity", "Claimed", "Observed", "Holds")


def inspection_rows(result: Outcome) -> list[tuple[str, ...]]:
    def shown(value: object) -> str:
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    return [
        table_row(
            one.name,
            shown(one.claimed),
            shown(one.observed),
            "yes" if one.holds else "NO",
            failed=not one.holds,
        )
        for one in result.inspections
    ]


POINT_FIGURES = ("Claimed", "Lower", "Upper", "Attainable*", "Gaussian**", "Accuracy")


def _swept_keys(result: Collection) -> list[str]:
    return list(dict.fromkeys(key for point in result.points for key in point.swept))


def point_columns(result: Collection) -> tuple[str, ...]:
    """A column for each swept key, and then the verdict and the figures."""
    keys = _swept_keys(result)
    names = [setting(key).capitalize() for key in keys]
    return *(keys if len(set(names)) < len(keys) else names), "Verdict", *POINT_FIGURES


def point_rows(result: Collection) -> list[tuple[str, ...]]:
    keys = _swept_keys(result)
    return [
        table_row(
            *(str(point.swept.get(key, "-")) for key in keys),
            point.verdict or "no claim",
            up(point.claim.epsilon) if point.claim else "-",
            down(point.epsilon_lower) if has_bounds(point) else "-",
            "-" if point.epsilon_upper is None else up(point.epsilon_upper),
            "-" if point.epsilon_attainable is None else f"{point.epsilon_attainable:.2f}",
            down(point.epsilon_gaussian) if shows_gaussian(point) else "-",
            f"{point.accuracy.mean:.1%}" if point.accuracy else "-",
            failed=point.verdict == "violated",
        )
        for point in result.points
    ]


def point_notes(result: Collection) -> list[str]:
    """What the columns of `point_rows` mean."""
    deltas, levels = (
        " or ".join(dict.fromkeys(values))
        for values in zip(
            *((f"{p.delta:g}", percent(p.confidence)) for p in result.points), strict=True
        )
    )
    conditions = f"It is {GAUSSIAN_CONDITION}."
    if not all(map(shows_gaussian, result.points)):
        conditions += " It is left out where the claim or the scores do not have that shape."
    upper = []
    if any(map(is_assumed, result.points)):
        upper.append("Upper bounds hold only if the training is as claimed.")
    if any(map(spares_a_record, result.points)):
        upper.append("Upper bounds are for the audited record. The most-used one's can be larger.")
    return [
        f"These are epsilons at delta {deltas}. Each lower bound holds at {levels} on its own, "
        "not jointly.",
        *upper,
        "* An estimate of what the best attack would prove from as many models, were the upper "
        "bound exact.",
        f"** {conditions}",
    ]
