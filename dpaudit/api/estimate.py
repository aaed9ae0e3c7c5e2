"""`estimate`: bounds from scores that the user already has. Nothing here imports torch."""

from collections.abc import Sequence
from typing import Any

from dpaudit.readers.scores import ScoreOptions
from dpaudit.reports.display import Result, present
from dpaudit.results.store import Place
from dpaudit.scores import audit
from dpaudit.scores.sources import ScoreInputs
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.judge import Policy


def estimate(
    members: Any = None,
    non_members: Any = None,
    delta: float = 1e-5,
    confidence: float = 0.95,
    *,
    file: Place | Sequence[Place] | None = None,
    memberships: Place | None = None,
    counts: Sequence[int] | None = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    false_alarm: float = 0.001,
    direction: str | None = None,
    one_run: bool = False,
    score_column: str | None = None,
    member_column: str | None = None,
    member_label: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    sheet: str | int | None = None,
    in_column: str | None = None,
    out_column: str | None = None,
    guesses: int | None = None,
    correct: int | None = None,
    canaries: int | None = None,
    require: str | Sequence[str] = (),
    out: Place | None = None,
) -> Result:
    """Lower bounds on epsilon from membership scores, and a verdict if there is a claim.

    Give the scores in one of three ways: `members` and `non_members`; `file`; or `counts`.

    Args:
        members, non_members: Each world's scores, as an array, a file or a list of files.
        file: A table or NPZ of scores and memberships, or two files whose contents tell which is
            which. With `memberships`, a file of the scores alone.
        counts: (TP, FN, FP, TN) at a threshold that was fixed in advance.
        epsilon: The claim, if any. With `sample_rate` and `steps` it asserts one run of Poisson
            DP-SGD, whose `noise_multiplier` may be given in its place.
        direction: Whether a member scores "higher" or "lower". The default is "higher", unless a
            file calls the scores a loss or the like.
        one_run: The scores are records of one model, each a member by a fair coin, and not
            independent runs.
        guesses: With `one_run`, a number of guesses that was fixed beforehand. Half go to each
            end of the scores. The bound then needs no correction for trying several numbers.
        correct, canaries: With `one_run` and `guesses`, in place of scores: how many guesses were
            right, and how many records had a coin.
        score_column, member_column, member_label, decimal: For a file that is ambiguous.
        header: Whether the first row names the columns, where that cannot be told.
        sheet: A workbook's sheet, by its name or its number from 1.
        in_column, out_column: The members' and the non-members' scores, in a file that has each
            world as a column.
        out: A folder for the result and its report.
        require: Premises that must have been checked, or the verdict is `inconclusive`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> members, non_members = rng.normal(2, 1, 1000), rng.normal(0, 1, 1000)
        >>> dpaudit.estimate(members, non_members, epsilon=1.0).verdict
        'violated'
    """
    claimed = ClaimSettings.of(
        epsilon=epsilon,
        noise_multiplier=noise_multiplier,
        sample_rate=sample_rate,
        steps=steps,
        delta=delta,
        confidence=confidence,
        false_alarm=false_alarm,
    )
    sheet = None if sheet is None else str(sheet)
    reading = ScoreOptions(
        score_column, member_column, member_label, decimal, header, sheet, in_column, out_column
    )
    source = ScoreInputs(members, non_members, file, memberships, reading)
    one_model = audit.OneRun(one_run, guesses, correct, canaries)
    return present(
        audit.run(source, counts, claimed, Policy.of(False, (), require), direction, one_model, out)
    )
