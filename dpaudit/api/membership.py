"""`audit_membership`: the audit of one model that was trained without canaries."""

from collections.abc import Sequence
from typing import Any

from dpaudit.checkpoints.membership import MembershipAttack, Tables, audit
from dpaudit.checkpoints.scoring import Checkpoint
from dpaudit.core.randomness import global_state_kept
from dpaudit.readers.columns import Format
from dpaudit.reports.display import Result, present
from dpaudit.results.store import Place
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.judge import Policy


@global_state_kept()
def audit_membership(
    checkpoint: Any,
    members: Any,
    non_members: Any,
    model: Any = None,
    *,
    fair_coin: bool = False,
    attack: str = "loss",
    references: Sequence[Any] = (),
    trained_on: Any = None,
    population: Any = None,
    label: str | None = None,
    drop: Sequence[str] = (),
    sheet: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    delta: float = 1e-5,
    confidence: float = 0.95,
    false_alarm: float = 0.001,
    require: str | Sequence[str] = (),
    out: Place | None = None,
) -> Result:
    """Attack a classifier or language model that was trained without canaries, on its own records.

    It measures how well the attack does. It bounds epsilon, and tests a claim, only with
    `fair_coin`.

    Args:
        checkpoint, model: As for `audit_checkpoint`.
        members, non_members: Training and held-out records: `(inputs, labels)`, a `Dataset`, or a
            file, exactly as the model takes them. For a causal language model's folder, which needs
            no `model`: lists or files of texts.
        fair_coin: Declare that each of these records became a member by its own fair coin, before
            training. A split by time, source or the order of a file is not one.
        attack: "loss", or "lira" or "rmia", which need `references`.
        references: Other models trained the same way, as modules or checkpoints.
        trained_on: [references, records]: which reference had which record, members first. By
            default none had any. It must not depend on the audited model's own split.
        population: For "rmia", further records to compare with. By default, all those given.
        label: A table's column of class indices, if more than one could be meant.
        drop: Columns that the model does not take. The others are matched by name to the members'.
        sheet, header, decimal: For a file that is ambiguous, as for `estimate`.
        require: Premises that must have been checked, or the verdict is `inconclusive`.

    Example:
        >>> x, y = torch.rand(400, 8), torch.randint(2, (400,))
        >>> untrained = torch.nn.Linear(8, 2)
        >>> result = dpaudit.audit_membership(untrained, (x[:200], y[:200]), (x[200:], y[200:]))
        >>> 0.35 < result.auc < 0.65
        True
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
    chosen = MembershipAttack(attack, references, trained_on, population)
    trained = Checkpoint(checkpoint, model)
    tables = Tables(label, drop, Format(decimal=decimal, header=header, sheet=sheet))
    policy = Policy.of(False, (), require)
    return present(
        audit(trained, members, non_members, chosen, claimed, policy, out, tables, fair_coin)
    )
