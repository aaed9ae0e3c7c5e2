"""The log of one run of a script: all that its instruments saw, as plain values."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from dpaudit.execution.resume import Arrays, Call


class _Log(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Step(_Log):
    """One noised step."""

    noise_multiplier: float
    """The one that the step is accounted with."""
    sample_rate: float | None = None
    """The one that the accountant was told, or None if it was told nothing."""
    rows: int
    """The per-record gradients that were clipped and summed."""
    live_rows: int
    """Those of them that were not zero, as padding is."""
    delivered: int | None = None
    """The records that a loader gave for it, if the rows could not be traced to them."""
    first: int
    """The first step that had the same batch."""
    matched: bool
    """Whether the model's input was seen to be a loader's batch."""
    divisor: float | None
    """The batch size that the noised sum is divided by."""
    foreign: bool = False
    """Whether its batch came from a data set that has none of the private records."""
    bound: float | None = None
    """The norm that the canaries were clipped to, over the one that the noise is scaled by."""
    squares: float = 0.0
    """The noise's sum of squares, in units of the accounted deviation."""
    draws: int = 0


class TensorNoise(_Log):
    """One tensor's noise over all steps, in the units of `Step`."""

    name: str
    squares: float = 0.0
    draws: int = 0
    share: float = 1.0
    """Its own part of the clip norm, under per-layer clipping."""
    silent: tuple[int, int] | None = None
    """The fewest and the most weights that had neither gradient nor noise in a step."""
    chance_zeros: int = 0
    """The most draws in a step that could be exactly zero, as floats now and then are."""
    is_embedding: bool = False

    @property
    def has_varying_silence(self) -> bool:
        return self.silent is not None and self.silent[1] - self.silent[0] > self.chance_zeros


class Agreement(_Log):
    """How often pairs of draws had the same sign. For fresh noise it is half the time."""

    between: str
    same: int = 0
    pairs: int = 0


class Window(_Log):
    """A stretch of steps over which the gauge had one set of signs."""

    squares: float
    """The sum over its steps of (canaries / noise multiplier)^2."""
    agreeing: int
    moved: int


class Uses(_Log):
    """Which records the steps used, where their batches could be traced to a loader."""

    records: int
    steps: int
    most: int
    """The uses of the most-used record."""
    within_a_step: int
    """The most times that one step had one record."""
    first_repeat: int
    """The number of steps before any record was used again."""


class Sensitivity(_Log):
    """One record's effect on a step's clipped sum, in units of the clip norm."""

    own: float = 0.0
    """Its own gradient's part."""
    on_others: float = 0.0
    """The change in the other records' part, when its input changes."""
    loss_mixes: bool = False
    """Whether the others' gradients depend on its output, through the loss."""
    buffers: list[str] = []
    """The saved buffers that its input changes."""
    forward_buffers: list[str] = []
    """The saved buffers that any forward pass changes."""


class Update(_Log):
    """Updates of the model by gradients that no noise had been added to."""

    source: Literal["private", "public", "unknown"]
    count: int
    tensor: str
    is_early: bool
    """Whether they began before `make_private`."""
    by_own_optimizer: bool
    """Whether the optimizer that Opacus wraps made them."""


class Training(_Log):
    """One call of `make_private`, and the steps that followed."""

    engine: int
    records: int
    copies: int
    """The most places that one record has among them."""
    sample_rate: float
    """The one that Opacus derives from the loader's length."""
    drawn_rate: float
    """The one that Opacus's loader draws with, which rounding can leave a little lower."""
    rounding: float
    """The relative error that its arithmetic may have."""
    steps: list[Step]
    tensors: list[TensorNoise]
    own_noise: bool
    """Whether the script adds the noise itself. Opacus gives every tensor the same deviation."""
    agreements: list[Agreement]
    repeated_noise: str | None
    gauge_weights: int
    windows: list[Window]
    uses: Uses | None
    sensitivity: Sensitivity | None
    updates: list[Update]
    changed_buffers: list[str]
    unexplained_buffers: list[str]
    """Those of them that neither the forward pass nor the weights account for."""
    fixed_seed: bool
    finite: bool
    faults: list[str]
    """What went wrong with our own instruments."""

    def rate_of(self, step: Step) -> float:
        """The sampling rate that a step is accounted with, or would have been."""
        return step.sample_rate or self.sample_rate


Segment = tuple[float, float, int]
"""Steps with one noise multiplier and one sampling rate, as Opacus's accountants list them."""


class Published(_Log):
    """An epsilon that the script set, or was given."""

    epsilon: float
    delta: float


class Engine(_Log):
    history: list[Segment]
    """What its accountant holds at the end, less what it was loaded with."""
    earlier: list[Segment]
    """What it was loaded with."""
    target: Published | None
    reported: Published | None
    """The last result of `get_epsilon`."""
    reported_after: int
    """The noised steps before that call."""


class RunLog(_Log):
    trainings: list[Training]
    engines: list[Engine]
    sharing: list[list[int]]
    """Each largest set of engines that read some record in common."""
    stopped: bool
    """Whether `--stop-after` ended it."""

    def as_arrays(self) -> Arrays:
        return {"log": np.frombuffer(self.model_dump_json().encode(), np.uint8)}

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        return cls.model_validate_json(arrays["log"].tobytes())


@dataclass(frozen=True)
class ScriptCall(Call):
    """One run of the script."""

    index: int
    stop_after: int | None
    noise_multiplier: float | None
    """The user's claim, if it is to replace the engine's."""

    @property
    def name(self) -> str:
        return f"run-{self.index:06d}"
