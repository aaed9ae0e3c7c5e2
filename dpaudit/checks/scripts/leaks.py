"""The inspections of what may pass the noise: a record's reach, other updates, and buffers."""

from collections.abc import Iterator

from dpaudit.checks.scripts import log
from dpaudit.verdicts import premises
from dpaudit.verdicts.evidence import Premise


def sensitivity(training: log.Training, found: log.Sensitivity, covered: float) -> Premise:
    """One record's effect on the clipped sum. The noise covers at most `covered` clip norms."""
    # Replacing a record is removing one and adding another, so half its effect is proved.
    effect, tolerance = max(found.own, found.on_others / 2), 10 * training.rounding
    proved, cause = effect > max(1, covered) + tolerance, None
    if found.on_others > tolerance:
        cause = (
            f"One record's input changes the other records' clipped gradients, by "
            f"{found.on_others:.3g} clip norms: a layer mixes the records of a batch."
        )
    elif proved:
        cause = (
            f"One record moves the clipped sum by {found.own:.3g} clip norms: its gradient's norm "
            "is computed wrongly, or records are not clipped one by one."
        )
    elif found.loss_mixes:
        cause = (
            "One record's output changes the other records' gradients: the loss mixes the records "
            "of a batch, so clipping does not bound a record's effect."
        )
    observed = float(f"{effect:.4g}")
    return premises.inspected("sensitivity, in clip norms", 1.0, observed, cause, proved)


def updates(training: log.Training) -> Premise:
    """Whether every update from a private batch went through the noise."""
    name, by_source = "updates without noise", {one.source: one for one in training.updates}
    if one := by_source.get("private"):
        how = "A second optimizer, or an update by hand, bypasses the clipping and the noise"
        if one.is_early:
            how = "The model is trained before make_private, with no clipping and no noise"
        elif one.by_own_optimizer:
            how = "The script steps the unwrapped optimizer, which neither clips nor adds noise"
        cause = f"{how}: {one.tensor} was updated {one.count:,} times from private batches."
        return premises.failed(name, 0, one.count, cause, proves_loss=True)
    if one := by_source.get("unknown"):
        cause = (
            f"{one.count:,} updates of {one.tensor} had no noise, and their gradients may come "
            "from private batches."
        )
        return premises.failed(name, 0, one.count, cause, proves_loss=False)
    return premises.held(name, 0, 0)


def buffers(training: log.Training) -> Premise:
    """Whether the model's saved buffers are free of the data."""
    name = "buffers that learn from the data"
    if names := training.sensitivity and training.sensitivity.buffers:
        cause = f"The model's buffer {names[0]} records the private inputs without noise."
        return premises.failed(name, 0, len(names), cause, proves_loss=True)
    if names := training.unexplained_buffers:
        cause = (
            f"The script changes the model's buffer {names[0]} outside its forward pass, and adds "
            "no noise. If it holds statistics of private batches, the claim is false."
        )
        return premises.failed(name, 0, f"perhaps {len(names)}", cause, proves_loss=False)
    return premises.held(name, 0, 0)


def divisor(training: log.Training) -> Iterator[Premise]:
    """A premise if the noised sum is divided by the size of its own batch, which is private."""
    steps = [step for step in training.steps if step.rows]
    if len({step.rows for step in steps}) > 2 and all(step.divisor == step.rows for step in steps):
        cause = (
            "The noised sum is divided by the real size of its batch, which reveals that size. "
            "Divide by the expected one."
        )
        yield premises.failed("divisor", "constant", "the batch's size", cause, proves_loss=False)


def silent_weights(training: log.Training) -> Iterator[Premise]:
    """A premise if the weights that get no noise change from step to step."""
    varying = [one for one in training.tensors if one.has_varying_silence]
    if varying and any(step.squares for step in training.steps):
        worst = max(varying, key=lambda tensor: tensor.is_embedding)
        cause = (
            f"In {worst.name}, weights that get no gradient get no noise either, so the weights "
            "that move show which records were used."
        )
        name, most = "weights without noise", max(worst.silent or (0,))
        yield premises.failed(name, 0, most, cause, proves_loss=worst.is_embedding)


def warnings(training: log.Training) -> Iterator[str]:
    for update in training.updates:
        if update.source == "public":
            yield (
                f"{update.count:,} updates had no noise. Their batches were not found among the "
                "private records, and are taken to be public."
            )
    if 2 * sum(step.matched for step in training.steps) < sum(s.rows > 0 for s in training.steps):
        yield (
            "The model's inputs are not a loader's batches as delivered. What the loop does to "
            "them was not inspected: mixup and statistics of the batch would break the claim."
        )
    if masked := [
        one.name
        for one in training.tensors
        if one.silent and one.silent[0] > one.chance_zeros and not one.has_varying_silence
    ]:
        yield f"Some weights of {masked[0]} get no gradient and no noise, and are taken as frozen."
