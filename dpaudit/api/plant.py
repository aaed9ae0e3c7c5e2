"""`plant` and `strip`: canaries for an audit of one training run, and their removal."""

from pathlib import Path
from typing import Any

from torch import nn

from dpaudit.checkpoints import planting
from dpaudit.checkpoints.base import Request
from dpaudit.core.randomness import global_state_kept
from dpaudit.gauge.sizing import SizeLimits
from dpaudit.results.store import Place
from dpaudit.verdicts.claim import ClaimSettings


@global_state_kept()
def plant(
    dataset: Any,
    manifest: Place,
    kind: str = "mislabelled",
    count: int | None = None,
    *,
    model: Any = None,
    noise_multiplier: float | None = None,
    epsilon: float | None = None,
    sample_rate: float | None = None,
    steps: int | None = None,
    delta: float = 1e-5,
    budget: float | None = None,
    max_weights: int | None = None,
    head: nn.Module | None = None,
    clip_share: float | None = None,
    classes: int | None = None,
    seed: int | None = None,
) -> Any:
    """`dataset` with canaries in it. Train on it anywhere, and then call `audit_checkpoint`.

    For a model of Keras, the result has `arrays` and `model`. For a pytree of JAX's, it has
    `arrays`, `parameters`, `loss(function)` and `with_tally(parameters)`.

    Args:
        dataset: Rows that are tensors, tuples whose first part is the input, or dicts. The gauge
            takes floats or token ids with any targets, and "text" takes token ids. The other
            kinds need a class index. For JAX and Keras, arrays such as `(x, y)`.
        manifest: Where the canaries and their coins are saved. Keep it secret. If it exists it is
            read, so that a restarted job trains on the same data.
        kind: "gauge": identical records that push weights added to `model`. It measures the noise,
            and is the one to test a claim of DP-SGD with. The others are each included by a fair
            coin, and give a lower bound on epsilon. "gradient": a crafted gradient on a weight
            added to `model`. "mislabelled": a record taken out of the data set, with a wrong
            label. "blank": an empty input with a few features lit. "text": random tokens.
        count: The number of coins, or of the gauge's records. If it is left out, there are 1,000
            coins, and the gauge takes as many records as the plan needs.
        model: For "gauge" and "gradient". A torch model is changed in place, so plant after
            freezing layers or adding an adapter, and before making the optimizer.
        noise_multiplier, sample_rate, steps: For the gauge, the plan. Each may be off by 30%.
        epsilon, delta: The plan's target, in place of its noise multiplier.
        budget: For the gauge, the most records to add, as a share of the data set. By default it is
            0.03, or more where that would detect too little.
        max_weights: For the gauge, the most weights to add. More detect a smaller shortfall.
        head: For the gauge, the layer from whose output the model computes its own loss. By
            default it is the last linear layer, if the model takes labels.
        clip_share: For the gauge under per-layer clipping, its bound over the whole clip norm.
        classes: The number of classes, or of tokens. By default, as many as a sample shows.
        seed: Leave it out, except in tests: whoever knows it knows the coins.

    Example:
        >>> model, records = torch.nn.Linear(64, 2), [(torch.rand(64), 0) for _ in range(1000)]
        >>> plan = {"noise_multiplier": 1.0, "sample_rate": 0.1, "steps": 100}
        >>> len(dpaudit.plant(records, "secret.npz", "gauge", 200, model=model, **plan))
        1200
    """
    plan = ClaimSettings.of(
        noise_multiplier=noise_multiplier,
        epsilon=epsilon,
        sample_rate=sample_rate,
        steps=steps,
        delta=delta,
    )
    request = Request(
        dataset, SizeLimits(count, budget, max_weights), model, classes, plan, head, clip_share
    )
    return planting.plant(request, Path(manifest), kind, seed)


@global_state_kept()
def strip(trained: Any) -> Any:
    """A state dict without the weights that `plant` added, for the original architecture.

    Audit first, or keep a checkpoint: stripped weights cannot be audited.

    Args:
        trained: A module, from which the gauge is also taken out in place; or a state dict or a
            checkpoint's path, which is left as it is. A pytree of JAX's gives the user's own.

    Example:
        >>> model, records = torch.nn.Linear(64, 2), [(torch.rand(64), 0) for _ in range(1000)]
        >>> plan = {"noise_multiplier": 1.0, "sample_rate": 0.1, "steps": 100}
        >>> planted = dpaudit.plant(records, "secret.npz", "gauge", model=model, **plan)
        >>> list(dpaudit.strip(model))
        ['weight', 'bias']
    """
    return planting.strip(trained)
