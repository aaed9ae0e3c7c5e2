"""The premise `other-updates`: once releases are pinned, the weights ignore the data."""

from collections.abc import Iterator
from typing import Final

from dpaudit.tracing import design
from dpaudit.tracing.ledger import Dependency, Ledger, Output
from dpaudit.tracing.pairs import PairedRun, Runs
from dpaudit.tracing.premises import preprocessing
from dpaudit.tracing.premises.faults import BLACK_BOX, MARK, Fault, at, crashed
from dpaudit.tracing.premises.noise import partly_noised

_PREMISE: Final = "other-updates"
_SELECTION = "Decide on public data, or on a noised number that is accounted for."


def faults(runs: Runs, is_dp_sgd: bool) -> Iterator[Fault]:
    """A claim that `is_dp_sgd` names its mechanism. One epsilon could rest on any noise."""
    watch = runs.watch
    if not any(one.digests for one in watch.outputs.values()) and watch.steps:
        yield Fault(_PREMISE, "No weights were found. Save them with torch.save or safetensors.")
    for pair in (runs.other_data, runs.past_filter, *runs.left_out[:1]):
        if pair is None or pair.is_same or preprocessing.reshaped(pair):
            continue
        if pair.spec.leave_out and pair.spec.pins_weights:
            continue  # A fixed size is public, and may be a divisor.
        yield _of_difference(runs, pair, is_dp_sgd)
    yield from _of_filtered(runs)
    if runs.reference and not all(one.is_finite for one in runs.reference.outputs.values()):
        yield Fault(_PREMISE, "The weights end as NaN, which hides whatever else they depend on.")
    yield from _of_flow(runs)
    yield from _of_unseen_tables(runs)
    yield from (_of_other_file(pair) for pair in runs.other_files if not pair.is_same)
    if (pair := runs.other_inputs) and runs.other_data and runs.other_data.is_same:
        sources = [s for some in watch.branches.values() for s in some]
        line = next((s.line for s in sources if s.line and s.kind != "draw"), "")
        yield Fault(
            _PREMISE,
            f"The weights change with inputs that the sampler did not pick{at(line)}: the rest of "
            f"its table, or others that may be public, as a validation set may be. {MARK}",
            pair=pair,
        )
    if pair := next((pair for pair in runs.flipped if not pair.is_same), None):
        read = {pair.reference.read_out[source] for source in pair.spec.distorted} - {""}
        lines = ", ".join(sorted(pair.spec.flips or read)[:3])
        yield Fault(
            _PREMISE,
            f"A choice on data that got no noise{at(lines)} changes the weights if it goes the "
            f"other way. {_SELECTION} {'' if runs.is_marked else MARK}".strip(),
            pair=pair,
        )
    if (pair := runs.other_data) and pair.is_same and runs.left_out and _is_unmoved(pair):
        what = "marked data" if runs.is_marked else "batches"
        yield Fault(
            _PREMISE,
            f"Other {what} did not move any noised sum. The script may read a cache, or train on "
            "something else. Remove the cache, and mark the data that it trains on.",
        )


def _of_filtered(runs: Runs) -> Iterator[Fault]:
    """A table's size is taken as public, but it must be all that other records changed."""
    for pair in filter(None, [runs.filtered, runs.nudged]):
        for name, key in pair.differing_constants[:1]:
            words = f"{key} in {name} changes with the marked data, and no noised sum reaches it."
            yield Fault(_PREMISE, f"{words} Take it from public data.", pair=pair)
    nudged = runs.nudged
    if nudged and nudged.keeps_sizes and not (nudged.is_same or nudged.other.failure):
        words = "Other last digits in the marked data change the weights, as through a statistic."
        yield Fault(_PREMISE, f"{words} {_SELECTION}", pair=nudged)
    if runs.filtered and runs.past_filter is None:
        yield Fault(
            _PREMISE,
            "Other records give other weights, and a table of another size. No two data sets were "
            "found that give the same size, so the size may not be the only cause. Keep or drop "
            "each record by fixed limits.",
        )


def _of_other_file(pair: PairedRun) -> Fault:
    file = pair.spec.data_file.name if pair.spec.data_file else ""
    output = pair.differing[0][0] if pair.differing else "the training"
    words = f"Other records in {file} change {output}, though every noised value is the same."
    if pair.spec.flips:
        lines = ", ".join(sorted(pair.spec.flips)[:3])
        words = f"A choice on {file}{at(lines)} changes {output} if it goes the other way."
    remedy = (
        f"So {file} reaches it apart from the batches, as through a statistic that NumPy or pandas "
        "takes. If that file is private, name it with --data, which shows more. If only a part is, "
        "mark that with dpaudit.private(...)."
    )
    if pair.differing and not any(weights.is_noised for _, weights, _ in pair.differing):
        remedy = "If you do not publish that, name what you do with --release."
    return Fault(_PREMISE, f"{words} {remedy}", pair=pair)


def _of_unseen_tables(runs: Runs) -> Iterator[Fault]:
    """NumPy does not show every use of an array, so the sampled ones must have been changed."""
    watch, pair = runs.watch, runs.other_inputs or runs.other_data
    if runs.is_marked or watch.has_modules or watch.has_backward or pair is None:
        return
    is_known = any(table.digests is not None for table in pair.reference.tables.values())
    if runs.left_out and (not is_known or pair.other.has_unchanged_array):
        yield Fault(_PREMISE, f"The table that the batches come from was not found. {MARK}")


def _is_unmoved(pair: PairedRun) -> bool:
    """A batch of an unusual size is another batch on other data, so it moves in any case."""
    usual = [b.shift for a, b in pair.compared if not pair.spec.roles[a.key].size]
    return not any(usual or [pair.largest_shift])


def _of_difference(runs: Runs, pair: PairedRun, is_dp_sgd: bool) -> Fault:
    if pair.other.failure:
        return crashed(_PREMISE, pair, "on other data")
    if step := pair.rescaled:
        return Fault(
            "noise",
            f"The scale of the noise{at(step.line)} depends on the batch, so it tells of the "
            "records. Fix the clip norm and the divisor beforehand, or take them from a noised "
            "number that is accounted for.",
            True,
            pair,
        )
    is_asked = bool(pair.spec.released)
    judged = [d for d in pair.differing if d[1].is_noised or is_asked or not runs.watch.steps]
    if not judged and pair.has_same_steps:
        return Fault(
            _PREMISE,
            f"What {pair.differing[0][0]} holds depends on the private data, and no noise reached "
            "it. If it is only a baseline, or records, name what is published with --release.",
            pair=pair,
        )
    name, weights, tensors = judged[0] if judged else ("", Output(), [])
    sources = {source for key in tensors for source in weights.sources.get(key, ())}
    noise = next(
        (s.line or "a library" for s in sources if s.kind == "draw"), pair.reference.loose_noise
    )
    if line := pair.reference.noised_statistic:
        words = f"The noise from {line} is added outside any batch or call of a model"
        return Fault(_PREMISE, f"{words}, where its privacy cannot be measured. {BLACK_BOX}")
    if noise:
        return Fault(
            _PREMISE,
            f"The data reach {_named(name, weights, tensors)} with random numbers from {noise} "
            f"that are no fresh Gaussian noise on a sum, so their privacy is unknown. {BLACK_BOX}",
            pair=pair,
        )
    if not runs.watch.steps and runs.watch.has_other_noise and not is_dp_sgd:
        words = "No noise is added to any sum, but there may be noise on the records themselves"
        return Fault("noise", f"{words}, whose privacy is unknown. {BLACK_BOX}")
    if not runs.watch.steps and runs.watch.stopped and not runs.watch.engines:
        return Fault(
            "noise",
            "No noise was added to the first batches, so the check stopped. If the noise comes "
            "later, give --stop-after a number above that of the batches before it.",
        )
    if tensors and all(key in weights.digests and key not in weights.shapes for key in tensors):
        words = f"The private data reach {_named(name, weights, tensors[:1])} without noise"
        remedy = "Save a state dict of weights alone."
        return Fault(
            _PREMISE, f"{words}, and that is loaded with the weights. {remedy}", True, pair
        )
    if len(pair.reference.steps) == len(pair.other.steps) > len(pair.steps):
        words = "The steps on other data could not be matched with the first run's"
        return Fault("sampling", f"{words}, as no sampler was seen to choose some of their rows.")
    flowed = [k for k in tensors if any(_is_data(s) for s in weights.sources.get(k, ()))]
    if flowed:
        return _unnoised(runs, name, weights, flowed, pair)
    return next(filter(None, (partly_noised(*both) for both in pair.steps)), None) or _chosen(
        runs, name, pair
    )


def _unnoised(runs: Runs, name: str, weights: Output, tensors: list[str], pair: PairedRun) -> Fault:
    named = _named(name, weights, tensors)
    line = next((weights.lines[key] for key in tensors if weights.lines.get(key)), "")
    picks = (s.line for key in tensors for s in weights.sources[key] if _is_data(s) and s.line)
    where = at(line) or (
        f", from the records read{at(line)}" if (line := min(picks, default="")) else ""
    )
    if not runs.watch.steps:
        cause = f"No noise is added: the private data reach {named} as they are{where}."
        return Fault("noise", f"{cause} Step the private optimizer, with noise.", True, pair)
    return Fault(
        _PREMISE,
        f"The private data reach {named} without noise{where}: on other data it differs, though "
        "every noised value is the same. Update weights and buffers from noised sums alone.",
        True,
        pair,
    )


def _chosen(runs: Runs, name: str, pair: PairedRun) -> Fault:
    """The weights differ though no data flow into them, so the data made a choice."""
    counts = len(pair.reference.steps), len(pair.other.steps)
    lines = [
        line
        for line, sources in pair.reference.branches.items()
        if any(design.is_private(source, runs.private, runs.other_data) for source in sources)
    ]
    words = f"The private data decide, without noise, what {name} holds{at(', '.join(lines[:3]))}."
    if counts[0] != counts[1] and pair.reference.noise_draws == pair.other.noise_draws != {}:
        return Fault(
            _PREMISE, "In some steps nothing was seen to be added to the noise. Add it to a sum."
        )
    if counts[0] != counts[1]:
        words = (
            "The private data decide, without noise, how many steps are "
            f"taken{at(', '.join(lines[:3]))}: {counts[0]:,} on these data and {counts[1]:,} on "
            "others."
        )
    elif step := next((a for a, b in pair.steps if abs(a.scale - b.scale) > 1e-4 * a.scale), None):
        words = (
            f"The noised sum from {step.line} is scaled by a number that depends on the batch, "
            "such as its real size. Divide by the expected size instead."
        )
        if not lines:
            return Fault("noise", words, True, pair)
    sampled = sum(pair.reference.tables[n].size for n in runs.private if n in pair.reference.tables)
    held_out = max(runs.watch.marked, default=0) - sampled if pair.spec.change else 0
    if pair is runs.past_filter:
        words += " It may be a statistic that is taken before the records are filtered or split."
        return Fault(_PREMISE, f"{words} {_SELECTION}", pair=pair)
    if held_out > 0 and (runs.trained_only is None or runs.trained_only.is_same):
        trained = runs.trained_only.spec.trained if runs.trained_only else None
        rows = "" if trained is None else f", from row {(~trained).argmax():,} on,"
        return Fault(
            _PREMISE,
            f"{words} It may rest on the {held_out:,} marked rows{rows} that are held out of "
            "training. If those are public, mark only the training rows, which declares that.",
            pair=pair,
        )
    return Fault(_PREMISE, f"{words} {_SELECTION}", True, pair)


def _of_flow(runs: Runs) -> Iterator[Fault]:
    """What the watched run saw flow into the weights, whether or not other data changed them."""
    for name, weights in runs.watch.outputs.items():
        if not weights.is_noised and runs.watch.steps:
            continue
        for key, sources in weights.sources.items():
            data = [s for s in sources if _is_data(s) or runs.may_be_of_all_records(s)]
            data.sort(key=repr)
            where = at(weights.lines[key] or next((s.line for s in data if s.line), ""))
            if any(design.is_private(s, runs.private, runs.other_data) for s in data):
                words = f"Private data flow into {key} in {name} without noise{where}."
                yield Fault(_PREMISE, f"{words} Update it from noised sums alone.")
            elif data and not runs.is_marked:
                words = f"{key} in {name} learns without noise{where}"
                yield Fault(_PREMISE, f"{words}, from data that may be public. {MARK}")
            else:
                continue
            return
    sampled = (step for step in runs.watch.steps if step.batches and not runs.is_marked)
    for source in (source for step in sampled for source in step.sources):
        if _is_data(source) and source.line and source.name not in runs.private:
            words = f"Inputs that the sampler did not pick{at(source.line)} move the noised sums."
            yield Fault(_PREMISE, f"{words} They may be public. {MARK}")
            return


def _is_data(source: Dependency) -> bool:
    return source.kind in ("marked", "rows", "input")


def _named(name: str, weights: Output, tensors: list[str]) -> str:
    if not any(tensors):
        return name or "the number of steps"
    if len(tensors) > 3:
        return f"{tensors[0]} and {len(tensors) - 1:,} more tensors in {name}"
    return f"{', '.join(tensors)} in {name}"


def other_outputs(runs: Runs, watch: Ledger) -> Iterator[str]:
    """The findings on what differs between the runs and is not judged."""
    if (pair := runs.other_data) is None or pair.other.failure or not pair.is_same:
        return
    files = [name for name, a, b in pair.outputs(False) if a.others != b.others]
    entries = {
        f"{key[:60]} in {name}": None
        for one in (pair, *runs.flipped)
        for name, ours, theirs in one.outputs()
        for key in ours.others
        if ours.others[key] != theirs.others.get(key)
    }
    is_read = any(design.is_private(source, runs.private, pair) for source in watch.read_out)
    printed = ["what it prints"] * (is_read and pair.reference.printed != pair.other.printed)
    if found := [*printed, *entries, *files]:
        more = f" and {len(found) - 4:,} more" * (len(found) > 4)
        yield (
            f"Besides the weights, these differ on other data, and no epsilon covers them: "
            f"{', '.join(found[:4])}{more}."
        )
