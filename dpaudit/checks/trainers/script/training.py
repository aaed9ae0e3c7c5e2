"""The watch on one private training: from a call of `make_private` to its last step."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dpaudit.canaries import interception
from dpaudit.checks.scripts import log
from dpaudit.checks.trainers.script import patching, replay
from dpaudit.checks.trainers.script.batches import BatchTracer
from dpaudit.checks.trainers.script.buffers import Buffers
from dpaudit.checks.trainers.script.gauge import Piece, ScriptGauge, row_counts
from dpaudit.checks.trainers.script.inputs import Inputs
from dpaudit.checks.trainers.script.noise import NoiseMeter
from dpaudit.checks.trainers.script.passes import Forward, Passes
from dpaudit.checks.trainers.script.records import Records
from dpaudit.checks.trainers.script.updates import Source, Updates

_REPLAYED = (0, 16)  # The steps to replay. An adapter's gradient is partly zero in the first.
_UNSEEDED = 67280421310721  # The seed of a `torch.Generator` that was given none.


@dataclass(frozen=True)
class Instruments:
    """What the trainings of one run share."""

    passes: Passes
    updates: Updates
    rng: np.random.Generator
    noise_multiplier: float | None
    """The user's claim, if it replaces the engine's."""


@dataclass(eq=False)
class _Pass:
    """A backward pass that reached the gauge."""

    pieces: list[Piece]
    forward: Forward | None
    """The call that holds the anchor."""
    sources: list[Source]


class WatchedTraining:
    """`model` is the script's module, and `hooks`, `optimizer` and `loader` are Opacus's for it."""

    def __init__(
        self, model: nn.Module, hooks: Any, optimizer: Any, loader: Any, shared: Instruments
    ) -> None:
        self.model, self.hooks, self.optimizer, self.shared = model, hooks, optimizer, shared
        self.records, self.sample_rate = Records(loader.dataset), 1 / len(loader)
        self.drawn_rate = min(getattr(loader, "sample_rate", 1), self.sample_rate)
        self.parameters: list[Any] = list(optimizer.params)
        self.names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self.buffers = Buffers(model)
        self.anchor = self._last_layer()
        batch = len(self.records.indices) * self.sample_rate
        self.gauge = ScriptGauge(hooks, optimizer, self.anchor, shared.rng, batch)
        self.meter = NoiseMeter(self._tensors())
        self.tracer = BatchTracer(self.records, shared.passes.loaders)
        self.inputs = Inputs(hooks.batch_first)
        self.updates_before = len(shared.updates.found)
        self.steps: list[log.Step] = []
        self.sensitivity: log.Sensitivity | None = None
        self.faults: dict[str, None] = {}
        self.fixed_seed = self.loss_mixes = self.is_noised = self._replaying = False
        self._own_noise = False
        self._replays = 0
        self._pending: list[_Pass] = []
        self._summed: list[_Pass] = []
        self._rows = self._canaries = 0
        self._clip_ratio = 1.0
        self.intercept()

    def _last_layer(self) -> nn.Module:
        """The anchor: the last layer that the optimizer trains, of torch's own if there is one."""
        trained = set(self.parameters)
        layers = [m for m in self.model.modules() if trained & set(m.parameters(recurse=False))]
        plain = [m for m in layers if isinstance(m, nn.Linear | nn.modules.conv._ConvNd)]
        return (plain or layers)[-1]

    def _tensors(self) -> list[log.TensorNoise]:
        tables = {m.weight for m in self.model.modules() if isinstance(m, nn.Embedding)}
        bounds = np.array(getattr(self.optimizer, "max_grad_norms", []), float)
        shares = bounds / np.linalg.norm(bounds) if len(bounds) else np.ones(len(self.parameters))
        return [
            log.TensorNoise(
                name=self.names.get(p, "a tensor"), share=share, is_embedding=p in tables
            )
            for p, share in zip(self.parameters, shares, strict=True)
        ] + [log.TensorNoise(name="the gauge", share=1 if len(bounds) == 0 else 0)]

    @functools.cached_property
    def _watchers(self) -> dict[str, interception.Around]:
        clip = "accumulate" if self.gauge.is_ghost else "clip_and_accumulate"
        methods = {"pre_step": self._pre_step, clip: self._clip, "add_noise": self._add_noise}
        return {name: patching.Outermost(ours) for name, ours in methods.items()}

    def intercept(self) -> None:
        """Watch the optimizer's methods, again if the script has since replaced one."""
        for name, ours in self._watchers.items():
            if getattr(vars(self.optimizer).get(name), "around", None) != ours:
                interception.around_method(self.optimizer, name, ours)

    @property
    def wants_replay(self) -> bool:
        return self._replays < len(_REPLAYED) and len(self.steps) >= _REPLAYED[self._replays]

    @property
    def is_hooked(self) -> bool:
        """Whether Opacus would take per-record gradients of a call of the anchor now."""
        enabled = getattr(self.hooks, "hooks_enabled", hasattr(self.gauge.reference, "grad_sample"))
        return enabled and self.anchor.training and self.gauge.reference.requires_grad

    def backward_begins(self, losses: list[Tensor]) -> None:
        edges = self.shared.passes.edges
        module = next((m for m in edges if self.anchor in set(m.modules())), None)
        if module is not None and self.wants_replay and getattr(self.hooks, "hooks_enabled", False):
            self.hooks.hooks_enabled = False
            self.gauge.is_resting = True
            try:
                self.loss_mixes |= replay.loss_mixes(losses, edges[module], self.hooks.batch_first)
            finally:
                self.hooks.hooks_enabled, self.gauge.is_resting = True, False
        self.gauge.reached.clear()

    def backward_ended(self, forwards: list[Forward], sources: list[Source]) -> None:
        holding = [f for f in forwards if self.anchor in set(f.module.modules())]
        # Other modules count too, if the batch reached them from the anchor's call, or the reverse.
        is_fed = any(x.requires_grad for forward in holding for x in forward.inputs)
        ours = [
            source
            for source in sources
            if source.forward is None
            or source.forward in holding
            or any(x.requires_grad for x in source.forward.inputs)
            or (is_fed and self.records.holds(source.delivery, []))
        ]
        if self.gauge.reached:
            self._pending.append(_Pass(list(self.gauge.reached), next(iter(holding), None), ours))
            del self._pending[: -max(2, len(row_counts(self.gauge.reference.grad_sample)))]
            self.is_noised = False
        elif holding and self._pending:  # Ghost clipping's second pass.
            self._pending[-1].sources += ours

    def _pre_step(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.gauge.mirror():
            self.faults["the script makes or reshapes per-record gradients itself"] = None
        return call(*args, **kwargs)

    def _clip(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._replaying:
            return call(*args, **kwargs)
        gauge, reference = self.gauge, self.gauge.reference
        self._pre_step(lambda: None)
        if reference.summed_grad is None:
            self._summed, self._rows, self._canaries = [], 0, 0
        if gauge.is_ghost:  # Only its last clipped pass counts: each clears the one before.
            clipped = [one for one in self._pending if one.pieces[0].backwards > 1]
            taken = (clipped or self._pending)[-1:]
            self._rows += sum(one.pieces[0].rows for one in taken)
            self._canaries += sum(piece.canaries for one in taken for piece in one.pieces)
        else:
            counts, ours = row_counts(reference.grad_sample), gauge.weight.grad_sample
            taken = self._pending[len(self._pending) - min(len(counts), len(self._pending)) :]
            self._rows += sum(counts)
            for gradients in ours if isinstance(ours, list) else [ours]:
                self._canaries += int(gradients[:, 0, 0].count_nonzero())
        self._summed += taken
        self._pending = []
        with self._gauge_bounded():
            return call(*args, **kwargs)

    @contextlib.contextmanager
    def _gauge_bounded(self) -> Iterator[None]:
        """Under per-layer clipping, give the gauge the whole clip norm, which its noise covers."""
        bounds = getattr(self.optimizer, "max_grad_norms", None)
        if bounds is not None and len(bounds) == len(self.parameters):
            place = [p is self.gauge.weight for p in self.optimizer.params].index(True)
            self.optimizer.max_grad_norms = [*bounds[:place], math.hypot(*bounds), *bounds[place:]]
        try:
            yield
        finally:
            if bounds is not None:
                self.optimizer.max_grad_norms = bounds

    def _add_noise(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        weight, updates = self.gauge.weight, self.shared.updates
        updates.settle()
        if weight.summed_grad is None:
            self.faults["the script's clipping leaves out the gauge"] = None
            weight.summed_grad, self._canaries = torch.zeros_like(weight), 0
        step, clip = self._step(), float(self.optimizer.max_grad_norm)
        for source in (source for one in self._summed for source in one.sources):
            source.private = True
        if self.wants_replay:
            self._replay(clip * self._clip_ratio)
        if any(p.summed_grad is None for p in self.parameters):
            self.faults["the optimizer does not keep its clipped sums where Opacus does"] = None
            return call(*args, **kwargs)
        tensors, weight.grad = [*self.parameters, weight], None
        sums = [p.summed_grad.detach().clone() for p in tensors]
        self._own_noise |= not getattr(call, "__module__", "").startswith("opacus.")
        result = call(*args, **kwargs)
        if weight.grad is None:
            self.faults["the script's noise leaves out the gauge"] = None
            weight.grad, self._canaries = torch.zeros_like(weight), 0
        if (unit := step.noise_multiplier * clip * self._clip_ratio) > 0:
            noised = [torch.zeros_like(p) if p.grad is None else p.grad for p in tensors]
            step.squares, step.draws = self.meter.add(sums, noised, unit)
        updates.noised(self.parameters, sums[:-1])
        self.gauge.noised(self._canaries, step.noise_multiplier)
        self.gauge.step_begins(step.noise_multiplier)
        self.steps.append(step)
        self._summed, self._rows, self._canaries, self.is_noised = [], 0, 0, True
        generator = self.optimizer.generator
        seed = torch.initial_seed() if generator is None else generator.initial_seed()
        self.fixed_seed |= seed < 2**32 or seed == _UNSEEDED
        return result

    def _step(self) -> log.Step:
        """The log of the step whose clipped sum is ready, but for its noise."""
        bound, claimed = None, self.shared.noise_multiplier
        if self._canaries:
            each = float(self.gauge.weight.summed_grad.norm()) / self._canaries
            if 0 < (ratio := each / float(self.optimizer.max_grad_norm)) < math.inf:
                bound = self._clip_ratio = ratio
        forwards = [one.forward for one in self._summed if one.forward]
        matched = [forward.delivery for forward in forwards if forward.delivery]
        for one in self._summed:
            if one.forward:
                self.inputs.note(one.forward, self.inputs.rows(one.forward, one.pieces[0].rows))
        live = sum(max(piece.live_rows for piece in one.pieces) for one in self._summed)
        return log.Step(
            noise_multiplier=float(self.optimizer.noise_multiplier) if claimed is None else claimed,
            rows=self._rows,
            live_rows=min(live, self._rows) if self._summed else self._rows,
            delivered=self.tracer.trace(self._rows, matched, max(1, len(self._summed))),
            first=self.tracer.first_step_with(self.inputs.digest(forwards), len(self.steps)),
            matched=bool(matched),
            divisor=getattr(self.optimizer, "expected_batch_size", None),
            foreign=bool(matched) and not any(self.records.holds(one, []) for one in matched),
            bound=bound,
        )

    def _replay(self, clip: float) -> None:
        """Measure the sensitivity on this step's last batch, unless that is too small."""
        last = self._summed[-1] if self._summed else None
        if last is None or last.forward is None or not last.forward.gradients:
            return
        forward = last.forward
        rows = self.inputs.rows(forward, last.pieces[0].rows)
        if rows < 2:
            return
        self._replays += 1
        if not set(self.parameters) <= set(forward.module.parameters()):
            self.faults[
                "the script calls the model's parts one by one, so no batch was replayed"
            ] = None
            return
        run = replay.Replay(
            forward,
            rows,
            self.inputs.per_record(forward),
            self.model,
            self.hooks,
            self.optimizer,
            self.anchor,
            self.rounding,
        )
        self._replaying = True
        try:
            with self.shared.passes.paused(), self.gauge.withdrawn():
                found = run.measure(clip, self.shared.rng)
        except Exception as error:  # The script's model may fail in any way on another input.
            self.faults[f"a batch could not be replayed ({error})"] = None
            return
        finally:
            self._replaying = False
        earlier = self.sensitivity or found
        self.sensitivity = log.Sensitivity(
            own=max(found.own, earlier.own),
            on_others=max(found.on_others, earlier.on_others),
            loss_mixes=self.loss_mixes,
            buffers=sorted({*found.buffers, *earlier.buffers}),
            forward_buffers=found.forward_buffers,
        )

    @property
    def rounding(self) -> float:
        half = any(p.element_size() < 4 for p in self.parameters)
        return 0.02 if half else self.gauge.rounding

    def summary(self, engine: int, updates: list[log.Update]) -> log.Training:
        self.gauge.end_window()
        changed = self.buffers.changed()
        inside = self.sensitivity.forward_buffers if self.sensitivity else []
        return log.Training(
            engine=engine,
            records=len(self.records.indices),
            copies=self.records.copies,
            sample_rate=self.sample_rate,
            drawn_rate=self.drawn_rate,
            rounding=self.rounding,
            steps=self.steps,
            tensors=self.meter.tensors,
            own_noise=self._own_noise,
            agreements=self.meter.agreements(),
            repeated_noise=self.meter.repeated,
            gauge_weights=self.gauge.size,
            windows=self.gauge.windows,
            uses=self.tracer.summary(),
            sensitivity=self.sensitivity,
            updates=updates,
            changed_buffers=changed,
            unexplained_buffers=[
                name
                for name in changed
                if name not in inside and not self.buffers.is_harmless(name)
            ],
            fixed_seed=self.fixed_seed,
            finite=all(bool(p.isfinite().all()) for p in self.parameters),
            faults=list(self.faults),
        )
