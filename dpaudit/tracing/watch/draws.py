"""Torch's random draws: noise is marked, samplers are recognised, and the rest is held."""

import array
import collections
import math
import pickle
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dpaudit.tracing.ledger import Dependency
from dpaudit.tracing.watch import labels
from dpaudit.tracing.watch.batches import FEWEST_RECORDS, Batches
from dpaudit.tracing.watch.forms import Draw, Form, Span
from dpaudit.tracing.watch.labels import CONSTANT, Label
from dpaudit.tracing.watch.linear import Linear
from dpaudit.tracing.watch.samplers import Samplers
from dpaudit.tracing.watch.state import WatchState, as_array, digest, frames, number

aten = torch.ops.aten
_GAUSSIAN = ("randn", "randn_like", "normal", "normal_", "normal_functional")
_UNIFORM = ("rand", "rand_like", "uniform_")
_CHOICES = ("randint", "randint_like", "random_", "randperm", "multinomial", "binomial")
_COINS = ("bernoulli", "bernoulli_")
_DROPOUT = ("native_dropout", "rrelu_with_noise", "rrelu_with_noise_")
HELD = 0.5  # In deviations for a Gaussian draw, and as a quantile for a uniform one.


class DrawWatch:
    def __init__(self, state: WatchState, batches: Batches, linear: Linear) -> None:
        self.state, self.spec, self.ledger = state, state.spec, state.ledger
        self.batches, self.linear, self.samplers = batches, linear, Samplers(state, batches)
        self.uniform: tuple[Any, int | None, object] | None = None
        """The latest uniform draw that could be a sampler's: its note, its seed and its site."""
        self.sizes: dict[object, _Sizes] = collections.defaultdict(_Sizes)
        self.gaussian: collections.Counter[object] = collections.Counter()
        self.states = array.array("q")
        self.recent: collections.deque[Draw] = collections.deque()
        self.by_state: weakref.WeakValueDictionary[int, Draw] = weakref.WeakValueDictionary()
        self.begin()

    def begin(self) -> None:
        """Start this process's list of seeds."""
        self.held_as: dict[int, int] = {}
        self.seeds: list[int] = []
        self.held_seeds: Iterator[int] = iter(())
        if reference := self.spec.reference:
            self.held_seeds = iter(pickle.loads(self.state.file("seeds", reference).read_bytes()))

    def handle(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        state, values = self.state, _by_name(func, args, kwargs)
        tensors = [one for one in values.values() if isinstance(one, Tensor)]
        if _is_initialising():
            return self._plain(func(*args, **kwargs), None)
        site = state.site()
        is_late = state.has_begun or self.ledger.marked
        if (
            is_late
            and name not in (*_CHOICES, *_DROPOUT)
            and (state.calls or state.fetches or not state.has_begun)
        ):
            self.ledger.has_other_noise |= name not in _COINS or not state.calls
        if name == "uniform_" and (values.get("from", 0) < 0 or not state.has_begun):
            state.note_noise(values["self"].shape)  # As `torch.distributions` draws Laplace noise.
        is_per_record = state.has_begun and (
            state.calls or state.fetches or name in _DROPOUT or site in self.spec.per_record
        )
        is_local = state.has_units and name in ("randperm", "random_", "randint")
        is_per_record = is_per_record or (is_local and self.samplers.sized is None)
        if is_per_record and not (state.fetches and name not in _DROPOUT):
            result = self._held(func, name, args, kwargs, values)
            return self._labelled(result, values, name)
        generator = values.get("generator") or _default_generator(values, tensors)
        seed = self._seed(generator) if generator and not state.fetches else None
        if name in _GAUSSIAN and not is_per_record:
            return self._gaussian(func, args, kwargs, values, site, generator, seed)
        result = self._labelled(func(*args, **kwargs), values, name)
        if not isinstance(result, Tensor):
            return result
        if not is_per_record:
            self.count(site, result.numel())
        if result.dim() == 1 and len(result) >= FEWEST_RECORDS and not state.calls:
            if name in _UNIFORM and (values.get("from", 0), values.get("to", 1)) == (0, 1):
                self.uniform = labels.note_of(result), seed, site
            elif name in _COINS:
                chances = values.get("p", 0.5 if name == "bernoulli_" else values["self"])
                return self.masked(result, chances, seed, site)
        if name == "binomial" and result.numel() == 1:
            count, chance = float(values["count"]), float(values["prob"])
            result.fill_(self.samplers.size_drawn(int(result), int(count), chance, seed))
        elif name == "randint" and not values.get("low"):
            result.copy_(
                torch.from_numpy(self.samplers.allocated(as_array(result), values["high"], seed))
            )
        elif name == "randperm" or (name == "multinomial" and not values.get("replacement")):
            population = values.get("n") or values["self"].shape[-1]
            result.copy_(torch.from_numpy(self.samplers.chosen(as_array(result), population)))
        elif state.has_begun and not is_per_record and name not in (*_CHOICES, *_COINS):
            labels.note_of(result).add(labels.of_source(Dependency("draw", site, state.line())))
        return result

    def compared(self, name: str, args: Sequence[Any], result: Tensor) -> None:
        """A comparison of fresh uniform numbers with a rate is a Poisson draw."""
        assert self.uniform is not None
        note, seed, site = self.uniform
        side = next(
            (i for i in (0, 1) if isinstance(args[i], Tensor) and labels.peek(args[i]) is note),
            None,
        )
        if side is None or result.shape != args[side].shape or result.dim() != 1:
            return
        self.uniform, level = None, args[1 - side]
        is_below = (name in ("lt", "le")) == (side == 0)
        drawn = result.clone()
        self.masked(result, level if is_below else 1 - level, seed, site, is_below)
        # The numbers must give the designed batch again, should they be used again.
        args[side].copy_(torch.where(drawn == result, args[side], result != is_below))

    def masked(
        self, mask: Tensor, chances: Any, seed: int | None, site: object, is_below: bool = True
    ) -> Tensor:
        self.sizes.pop(site, None)  # Tables of several sizes do not make it a draw for each record.
        chances = as_array(chances) if isinstance(chances, Tensor) else chances
        drawn = as_array(mask).astype(bool)
        if (designed := self.samplers.masked(drawn, chances, seed, is_below)) is not drawn:
            mask.copy_(torch.from_numpy(designed))
        labels.note_of(mask).set(CONSTANT)
        return mask

    def _gaussian(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        values: dict[str, Any],
        site: object,
        generator: Any,
        seed: int | None,
    ) -> Tensor:
        mean, deviation = values.get("mean", 0.0), values.get("std", 1.0)
        place = number(digest(generator.get_state())) if generator else None
        label = labels.label_of(deviation) if isinstance(deviation, Tensor) else None
        if isinstance(mean, Tensor):  # Torch itself draws around zero, and then adds the mean.
            args = [torch.zeros_like(mean), *args[1:]]
        result = func(*args, **kwargs)
        self.count(site, result.numel())
        if not result.numel() or not result.is_floating_point():
            return result
        is_uneven = False
        if isinstance(deviation, Tensor):
            is_uneven, deviation = bool(deviation.min() < deviation.max()), float(deviation.min())
        place = number(digest(result.reshape(-1)[:64])) if place is None else place
        label = self.marked(result, self.new(site, place, seed), deviation, label, is_uneven)
        if isinstance(mean, Tensor) or mean:
            if not isinstance(mean, Tensor):
                return self.linear.write(result, [], label)
            added = self.linear.add(aten.add_.Tensor, "add_", (result, mean), {})
            if added is None:
                labels.note_of(result.add_(mean)).add(labels.label_of(mean))
        return result

    def marked(
        self,
        noise: Tensor,
        draw: Draw,
        deviation: float,
        label: Label | None = None,
        is_uneven: bool = False,
    ) -> Label | None:
        """Record that a tensor holds a multiple of a draw, and return its label."""
        form = Form({(draw, 0, None): deviation} if deviation else {}, {}, True, is_uneven)
        if deviation and not draw.is_early:
            label = labels.join(label, labels.of_source(Dependency("draw", draw.site, draw.line)))
        self.linear.write(noise, [Span(0, noise.numel(), form)] * bool(deviation), label)
        return label

    def new(self, site: object, place: int, seed: int | None) -> Draw:
        self.gaussian[site] += 1
        self.samplers.noises += 1
        return self.keep(Draw(site, self.state.line(), place, seed, not self.state.has_begun))

    def keep(self, draw: Draw) -> Draw:
        self.recent.append(draw)
        self.by_state[draw.state] = draw
        if len(self.recent) > 2000:
            self._retire()
        return draw

    def _retire(self) -> None:
        if not (draw := self.recent.popleft()).protects and draw.is_seen and not draw.is_early:
            self.states.append(draw.state)

    def count(self, site: object, numbers: int) -> None:
        """Record how many numbers a place drew, which tells whether it draws for each record."""
        if self.state.has_begun:
            self.sizes[site].add(self.batches.counts.total(), numbers)
            self.linear.releases.unheld += numbers

    def _plain(self, result: Any, label: Label | None) -> Any:
        return self.linear.write(result, [], label) if isinstance(result, Tensor) else result

    def _labelled(self, result: Any, values: dict[str, Any], name: str) -> Any:
        """A draw depends on its arguments' values, unless it takes only their shape."""
        label = CONSTANT if self.state.has_begun else None
        takes_shape = name.endswith(("_like", "_")) and name not in _DROPOUT
        for key, value in values.items():
            if isinstance(value, Tensor) and not (takes_shape and key == "self"):
                self.linear.use(value)
                label = labels.join(label, labels.label_of(value))
        for part in labels.tensors_in(result):
            self._plain(part, label)
        return result

    def _held(
        self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], values: Any
    ) -> Any:
        """A draw for each record. A paired run gives every record the same, and draws nothing."""
        if not self.state.is_paired:
            return func(*args, **kwargs)
        if name == "native_dropout":
            keeps = values["train"] is False or values["p"] == 1
            scale = 1 if keeps else 1 / (1 - values["p"])
            return args[0] * scale, torch.ones_like(args[0], dtype=torch.bool)
        if name in _DROPOUT:
            middle = (values.get("lower", 1 / 8) + values.get("upper", 1 / 3)) / 2
            args = [*args[:2], middle, middle, *args[4:]]
        tensors = [one for one in values.values() if isinstance(one, Tensor)]
        generator = values.get("generator") or _default_generator(values, tensors)
        before = generator.get_state() if generator else None
        result = func(*args, **kwargs)
        if generator:
            generator.set_state(before)
        if name in _GAUSSIAN:
            result.zero_().add_(values.get("mean", 0.0)).add_(HELD * values.get("std", 1.0))
        elif name in _UNIFORM:
            result.fill_((values.get("from", 0) + values.get("to", 1)) * HELD)
        elif name in _COINS:
            result.fill_(1)
        elif name in ("_sample_dirichlet", "_standard_gamma"):  # As behind Beta, for mixup.
            result.copy_(args[0] / (args[0].sum(-1, keepdim=True) if "dirichlet" in name else 1))
        elif name == "randperm":
            result.copy_(torch.arange(len(result)).roll(1))
        elif name.startswith("rand"):
            result.fill_(values.get("low", values.get("from", 0)))
        elif name not in _DROPOUT and (first := next(labels.tensors_in(result), None)) is not None:
            is_idle = not any(values.get(key) for key in ("dropout_p", "dropout"))
            if not (is_idle and values.keys() & {"dropout_p", "dropout"}):
                self.linear.releases.unheld += first.numel()
        return result

    def _seed(self, generator: Any) -> int:
        """The generator's seed. In a paired run, the n-th new seed becomes the reference's n-th."""
        seed = generator.initial_seed()
        if self.state.is_paired:
            if seed not in self.held_as:
                self.seeds.append(held := next(self.held_seeds, seed))
                self.held_as |= {held: held, seed: held}
            if self.held_as[seed] != seed:
                generator.manual_seed(self.held_as[seed])
        return seed

    def finish(self) -> None:
        while self.recent:
            self._retire()
        self.samplers.finish()
        ledger = self.ledger
        ledger.noise_draws = {site: self.gaussian[site] for site in ledger.noise_draws}
        varying = {site for site, sizes in self.sizes.items() if sizes.vary}
        ledger.per_record = (ledger.per_record | varying) - ledger.noise_draws.keys()
        self.state.file("seeds").write_bytes(pickle.dumps(self.seeds))


class _Sizes:
    """How many numbers one place draws between two batches, which tells if it draws per record."""

    def __init__(self) -> None:
        self.batch = self.count = self.batches = 0
        self.totals: set[int] = set()

    def add(self, batch: int, count: int) -> None:
        if batch != self.batch:
            if self.batches > 1 and len(self.totals) < 3:  # A loader may fetch two at the start.
                self.totals.add(self.count)
            self.batch, self.count, self.batches = batch, 0, self.batches + 1
        self.count += count

    @property
    def vary(self) -> bool:
        # A step's draws double where a loader skips its pause, and do not double for each record.
        return len(self.totals) > 2 or math.gcd(*self.totals) < min(self.totals, default=0)


def _by_name(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs


def _default_generator(values: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
    device = torch.device(values.get("device") or (tensors[0].device if tensors else "cpu"))
    if device.type == "cpu":
        return torch.default_generator
    module: Any = getattr(torch, device.type, None)
    if generators := getattr(module, "default_generators", None):
        return generators[module.current_device() if device.index is None else device.index]
    return None


def _is_initialising() -> bool:
    """Whether `torch.nn.init` is drawing a layer's starting weights."""
    for _, frame in zip(range(7), frames(), strict=False):
        if frame.f_globals.get("__name__") == "torch.nn.init":
            return True
    return False
