"""The premises `noise` and `secret-noise`: is the noise fresh, and is it unknown?"""

from collections.abc import Iterator

from dpaudit.tracing.ledger import Dependency, Ledger, NoisedStep, is_guessable
from dpaudit.tracing.pairs import Runs
from dpaudit.tracing.premises.faults import Fault, at

_AFRESH = "Draw new noise for every tensor and step, and never seed a generator twice."


def faults(watch: Ledger) -> Iterator[Fault]:
    if watch.repeated_noise:
        line, is_noise = watch.repeated_noise
        words = "the same noise is drawn twice" if is_noise else "the noise repeats another draw"
        yield Fault(
            "noise",
            f"A generator returns to an earlier state, so {words}{at(line)}. {_AFRESH}",
            is_noise,
        )
    if watch.shared_noise:
        is_same, line = watch.shared_noise
        words = "add the same noise to different sums" if is_same else "share a part of their noise"
        remedy = "Seed each rank's generator differently, or add the noise after the all-reduce."
        yield Fault("noise", f"Two ranks {words}{at(line)}. {remedy}", is_same)
    if watch.tied_draw:
        yield Fault(
            "sampling",
            f"The ranks' samplers{at(watch.tied_draw)} have one seed, so a record is drawn along "
            "with one of another rank's, and not independently. Seed each rank differently.",
        )
    for source in sorted(_sources(watch), key=repr):
        if source.kind == "reused":
            words = f"The same noise is added to two sums{at(source.line)}, or is taken off again"
            yield Fault("noise", f"{words}, so a sum can be read without it. {_AFRESH}", True)
        elif source.kind == "tangled":
            words = f"The noise{at(source.line)} is shared among entries or steps"
            yield Fault("noise", f"{words}, which is not accounted for. {_AFRESH}")
        elif source.kind == "draw" and source.name in watch.exposed:
            words = f"The noise from {source.line} also reaches the weights apart from its sum"
            yield Fault("noise", f"{words}, so it may be undone. Use it only to add to the sum.")


def _sources(watch: Ledger) -> set[Dependency]:
    return {s for one in watch.outputs.values() for some in one.sources.values() for s in some}


def is_tangled(watch: Ledger) -> bool:
    """Earlier noise may come with its own earlier sums, which is only momentum."""
    if watch.is_correlated and any(len(step.batches) > 1 for step in watch.steps):
        return True
    return bool(watch.shared_noise) or any(source.kind == "tangled" for source in _sources(watch))


def partly_noised(first: NoisedStep, second: NoisedStep) -> Fault | None:
    """One step in two runs, which must add noise to as many entries."""
    few, many = sorted([first.entries, second.entries])
    if not 0 < few < many:
        return None
    return Fault(
        "noise",
        f"For some batches only {few:,} of the {many:,} entries{at(first.line)} get noise, which "
        "shows what they hold. Add noise to every parameter in every step, even with no gradient.",
    )


def of_small_batches(runs: Runs) -> Iterator[Fault]:
    for ours, theirs in runs.lone.steps if runs.lone else ():
        if 0 < theirs.size <= runs.watch.processes and (fault := partly_noised(ours, theirs)):
            yield fault
            break
        if ours.is_finite and not theirs.is_finite:
            yield Fault(
                "sensitivity",
                f"A record whose gradient is zero makes the sum{at(ours.line)} not a number, "
                "which no noise hides. Add a small number to the norm that is divided by.",
            )
            break
    pair = runs.emptied
    counts = (
        [(one.noise_draws, one.poisson) for one in (pair.reference, pair.other)] if pair else []
    )
    if pair and not pair.other.failure and counts[0] != counts[1]:
        yield Fault(
            "sampling",
            "The script skips empty batches, or draws them again, but the accountant assumes that "
            "they get their noise like any other. Add noise to a sum of zero.",
        )


def _is_settings(name: str) -> bool:
    """Such files are usually published with a model."""
    return name.endswith((".json", ".yaml", ".yml", ".toml", ".md"))


def fixed_seed(runs: Runs) -> str | None:
    """A finding, if the noise or the batches can be drawn again by someone else."""
    seeds = runs.watch.seeds
    remedy = "Seed from the operating system, as with secrets.randbits(63), or not at all."
    if runs.reference and seeds & runs.reference.seeds:
        return (
            "The script fixes its seed, so whoever has the script can draw the same noise or "
            f"batches, and subtract them. {remedy}"
        )
    outputs = runs.watch.outputs.items()
    holders = [
        name for name, one in outputs if one.has_seed and (one.digests or _is_settings(name))
    ]
    if holders:
        return (
            f"{holders[0]} holds the seed or the state of the generator, so whoever has that file "
            "can draw the same noise, and subtract it. Publish the weights alone, and "
            "name them with --release."
        )
    guessable = list(filter(is_guessable, seeds))
    if guessable and (len(seeds) < 4 or len(guessable) > len(seeds) / 2):
        what = "the time" if min(guessable) > 1e9 else "small"
        return f"The script's seed is {what}, so it can be guessed. {remedy}"
    return None
