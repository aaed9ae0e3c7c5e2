"""`audit_checkpoint`: the audit of one model that was trained with planted canaries."""

from collections.abc import Sequence
from typing import Any

from dpaudit.checkpoints.checkpoint import audit
from dpaudit.checkpoints.scoring import Checkpoint
from dpaudit.core.randomness import global_state_kept
from dpaudit.reports.display import Result, present
from dpaudit.results.store import Place
from dpaudit.verdicts.claim import ClaimSettings
from dpaudit.verdicts.judge import Policy


@global_state_kept()
def audit_checkpoint(
    manifest: Place,
    checkpoint: Any,
    model: Any = None,
    *,
    reference: Any = None,
    clip_share: float | None = None,
    schedule: str | Sequence[float] | None = None,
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
    """Audit a model that was trained on a data set from `plant`.

    Args:
        manifest: The file that `plant` wrote.
        checkpoint: A file or folder as torch, transformers, peft, Lightning or Opacus save it; a
            state dict; or the module itself. For the gauge, also a pytree or a model of Keras.
        model: The architecture: a module, a factory, or `"file.py:factory"`. The gauge, gradient
            canaries and a `checkpoint` that is a module need none.
        reference: The weights before training, whose scores are subtracted. It sharpens the
            attack on a pre-trained model.
        clip_share: Under per-layer clipping, the added weights' bound over the whole clip norm.
        schedule: For a gauge that has no tally of its steps: "constant", "linear" or "cosine", or
            each step's learning rate.
        epsilon: The claim, if any. With `sample_rate` and `steps` it asserts one run of Poisson
            DP-SGD, whose `noise_multiplier` may be given in its place.
        out: A folder for the result and its report.
        require: Premises that must have been checked, or the verdict is `inconclusive`.

    Example:
        >>> model, records = torch.nn.Linear(64, 2), [(torch.rand(64), 0) for _ in range(1000)]
        >>> claim = {"noise_multiplier": 1.0, "sample_rate": 0.1, "steps": 100}
        >>> planted = dpaudit.plant(records, "secret.npz", "gauge", model=model, **claim)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> for x, y in torch.utils.data.DataLoader(planted, 100, shuffle=True):  # With no noise.
        ...     optimizer.zero_grad()
        ...     torch.nn.functional.cross_entropy(model(x), y).backward()
        ...     optimizer.step()
        >>> dpaudit.audit_checkpoint("secret.npz", model, **claim).verdict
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
    trained = Checkpoint(checkpoint, model, reference, clip_share, schedule)
    return present(audit(manifest, trained, claimed, Policy.of(False, (), require), out))
