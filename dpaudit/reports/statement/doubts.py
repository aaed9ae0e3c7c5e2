"""Why audits that each pass may still not support one claim about one model."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from dpaudit.core.rounding import down, up
from dpaudit.reports import routes, wording
from dpaudit.reports.wording import distinct
from dpaudit.results.schema import ClaimSummary, Outcome

Audits = Mapping[str, Outcome]
"""By the names that the statement gives them."""
_NEAR = 1.02  # Two accountants' epsilons for one training differ by less.
_ROUNDED = 1.001  # A measured noise multiplier is rounded down, which raises its epsilon by less.


def whole_claim(audit: Outcome) -> ClaimSummary | None:
    """Its claim, unless that is about only the first steps."""
    return None if audit.claim is None or audit.claim.is_partial else audit.claim


def of(audits: Audits, weakest: Outcome | None, commit: str | None) -> Iterator[str]:
    """`weakest` has the claim that the statement gives, and `commit` is the declared one."""
    for name, one in audits.items():
        if one.stopped_after:
            yield (
                f"The {name} saw only the first {one.stopped_after:,} steps of the training. Check "
                "the script again with --keep, or without --stop-after."
            )
    yield from _of_subjects(list(audits.values()), commit)
    yield from _of_claims([one for one in audits.values() if whole_claim(one)])
    for name, one in audits.items():
        if weakest and not one.claim:
            yield from _of_measurements(name, one, weakest)


def _of_subjects(results: list[Outcome], declared: str | None) -> Iterator[str]:
    hashed = [one for one in results if one.weights]
    if not _are_linked([one.weights for one in hashed]):
        yield (
            "The audits hashed different weights, so they may be of different models. If a script "
            "saves both, check it with --keep, and leave neither out of --release."
        )
    if hashed and any(map(whole_claim, results)) and not any(map(whole_claim, hashed)):
        yield (
            "No audit tested the claim on the weights that are named here. Give that audit the "
            "claim, or check their script with --keep."
        )
    if hashed and any(one.route == "black-box" for one in results):
        yield "A black-box check is of a function, and nothing ties that to these weights."
    for first, second in itertools.combinations([one for one in results if one.code], 2):
        if not _is_same_code(first, second):
            names = " and ".join(distinct([first.code, second.code]))
            yield f"The audits checked different code, or different versions of it: {names}."
            break
    if len(commits := distinct(one.commit for one in results)) > 1:
        yield f"The audits checked different commits: {'; '.join(commits)}."
    for commit in commits if declared else ():
        if not commit.startswith(declared or ""):
            yield f"The declared commit is not the one that was checked, {commit}."


def _is_same_code(first: Outcome, second: Outcome) -> bool:
    """A script and a function in it are the same, and two functions of one file are not."""
    files = [[*one.hashes.values()][:1] for one in (first, second)]  # The code's comes first.
    functions = {(one.code or "").rpartition(":")[2] for one in (first, second)}
    return files[0] == files[1] and ("script" in (first.route, second.route) or len(functions) == 1)


def _are_linked(hashed: list[dict[str, str]]) -> bool:
    """Whether each is of the first's model, directly or through a check that saved both."""
    linked, others = hashed[:1], hashed[1:]
    for known in linked:  # It grows.
        linked += [one for one in others if are_one_model(known, one)]
        others = [one for one in others if one not in linked]
    return not others


def are_one_model(*hashed: dict[str, str]) -> bool:
    """Whether two audits share a file of weights, and differ in no file that both have.

    A script may write more files than were audited, and a file may have been moved or renamed.
    """
    shared = set.intersection(*({*files.values()} for files in hashed))
    names = set.intersection(*({PurePath(path).name for path in files} for files in hashed))
    matched = {PurePath(path).name for files in hashed for path in files if files[path] in shared}
    return bool(shared) and names <= matched


def _of_claims(claimed: list[Outcome]) -> Iterator[str]:
    claims = [(one.claim.epsilon, one.delta) for one in claimed if one.claim]
    epsilons, deltas = zip(*claims or [(0, 0)], strict=True)
    if len(set(deltas)) > 1 or max(epsilons) > _NEAR * min(epsilons):
        each = distinct(f"{up(epsilon)} at delta {delta:g}" for epsilon, delta in claims)
        yield (
            f"The audits tested different claims: epsilon {', and '.join(each)}. The statement "
            "gives the largest epsilon."
        )
    for what in ("unit", "adjacency"):
        if len(found := distinct(getattr(one, what) for one in claimed)) > 1:
            yield f"The audits disagree on the {what}: {' and '.join(found)}."


def _of_measurements(name: str, audit: Outcome, claimed: Outcome) -> Iterator[str]:
    """What an audit that was given no claim found against the statement's."""
    claim, found = claimed.claim, []
    assert claim is not None
    if wording.has_bounds(audit) and audit.epsilon_lower > claim.epsilon:
        found.append(f"an epsilon of at least {down(audit.epsilon_lower)}")
    most = audit.apparent_noise_interval and audit.apparent_noise_interval[1]
    if most is not None and most < (claim.noise_multiplier or 0):
        found.append(f"a noise multiplier of at most {up(most)}")
    if routes.of(audit).watches:
        limit = claim.epsilon * (_ROUNDED if claim.noise_multiplier else 1)
        if audit.epsilon_upper is None or {"fails", "unsettled"} & {*audit.premises.values()}:
            found.append("a premise that does not hold")
        elif audit.epsilon_upper > limit or audit.delta > claimed.delta:
            found.append(
                f"training with an epsilon of {up(audit.epsilon_upper)} at delta {audit.delta:g}"
            )
    if found:
        yield f"The {name} tested no claim, but found {' and '.join(found)}. Give it the claim."
