"""The words and the questions that all routes' displays share."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from dpaudit.results.schema import (
    ClaimSummary,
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


def accountant(name: str) -> str:
    return ACCOUNTANT_NAMES.get(name, name.replace("_", " "))


def distinct(values: Iterable[str | None]) -> list[str]:
    """Each of the words that there are, once and in order."""
    return list(dict.fromkeys(filter(None, values)))


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def described(claim: ClaimSummary) -> str:
    if claim.noise_multiplier is None or not (claim.sample_rate and claim.steps):
        return claim.description
    return (
        f"Poisson DP-SGD with noise multiplier {claim.noise_multiplier:.6g}, sampling rate "
        f"{claim.sample_rate:.6g} and {claim.steps:,} steps"
    )


def title(result: Any) -> str:
    return {
        "violated": "Violated: the privacy claim is false",
        "consistent": "Consistent: no violation was found",
        "inconclusive": "Inconclusive: this audit could not settle the claim",
        None: "No claim was tested",
    }[result.verdict]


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


def what_was_read(result: Outcome | Collection) -> list[str]:
    outcomes = result.points if isinstance(result, Collection) else [result]
    return list(dict.fromkeys(f"Read {words}" for one in outcomes for words in one.read))


def has_bounds(result: Outcome) -> bool:
    """Whether the audit had canaries with coins. A gauge alone bounds no epsilon."""
    return result.canaries > 0 and not result.no_bound


def shows_gaussian(result: Outcome) -> bool:
    return has_bounds(result) and result.epsilon_gaussian_applies


def is_assumed(result: Outcome) -> bool:
    """Whether its upper bound holds only if the training is as claimed."""
    return result.route != "recipe" or "declared-event" in result.upper_conditions


def spares_a_record(result: Outcome) -> bool:
    """Whether some other record has a larger upper bound than the audited one."""
    return (result.epsilon_upper_most_used or 0) > (result.epsilon_upper or 0)


def gap(result: Outcome) -> str:
    """What the distance between the bounds is made of, if that can be estimated."""
    lower, best, upper = result.epsilon_lower, result.epsilon_attainable, result.epsilon_upper
    if best is None or upper is None or not lower < upper < math.inf:
        return ""
    if result.verdict == "violated" and is_assumed(result):  # That upper bound was just refuted.
        return ""
    sample = f"{result.members + result.non_members:,} canaries"
    if result.canaries == 1:
        sample = f"{result.models:,} {'counted runs' if result.route == 'black-box' else 'models'}"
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
