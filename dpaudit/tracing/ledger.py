"""What one run of a script is asked to do, and what it recorded, as plain values."""

import struct
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

Key = tuple[str, int]
"""A batch, as the place in the code that drew it and its number there. It is alike in every run."""
ALL = "all"
"""In a key, the place of a step for which no sampler was seen: it may hold every record."""
MOST_PROCESSES = 16
DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet", ".npy", ".npz", ".pt", ".pth")
"""Those of the files whose records a run can replace, with or without a further ".gz"."""
OTHER_SUFFIXES = (".json", ".pkl", ".pickle", ".joblib", ".yaml", ".yml")
"""Those of further files in which a script may keep statistics."""
RETURNED = "returned.pt"
"""The file for the model that a checked function returns."""
Segment = tuple[float, float, int]
"""A noise multiplier, a sampling rate and a number of steps."""
DataChange = Literal[
    "all", "copies", "few", "block", "trained", "records", "same-labels", "ends", "digits", "unit"
]
"""Which marked records are replaced: all; nearly all by one, or by the few others; most by one; the
sampled; a few, with other labels or their own; those at the ends of a range; every fraction's last
digits; or one user's."""


def holds_records(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(DATA_SUFFIXES)


def is_guessable(seed: int) -> bool:
    """Whether a seed is small, or is the time."""
    return 0 <= seed < 1 << 17 or any(abs(seed / 1000**k - time.time()) < 1e5 for k in range(4))


class Dependency(NamedTuple):
    """Something other than a release that a value depends on."""

    kind: Literal[
        "marked", "rows", "input", "statistic", "table", "weights", "draw", "reused", "tangled"
    ]
    """The marked data; a table's rows; another input of a model; a reduction of some unmarked
    rows; a product of such rows with weights, outside any model; what may be trained weights that
    left torch; a draw that is no release's noise; noise that protects two sums; or noise that is
    shared in a way that is not followed. The name of the fourth and fifth is their rows' number."""
    name: Any = None
    line: str = ""


class Progress(NamedTuple):
    """How far one process of a run is."""

    steps: int
    operations: int
    is_waiting: bool
    """Whether it waits for another rank."""

    def packed(self) -> bytes:
        return struct.pack("qqq", *self)

    @classmethod
    def of_all(cls, packed: bytes) -> list["Progress"]:
        """That of the script's own process, and then of each rank."""
        return [cls(*one) for one in struct.iter_unpack("qqq", packed)]


class Bin(NamedTuple):
    """One of the bins that each record fell into once, as under balls-in-bins sampling."""

    allocation: bytes
    place: int
    bins: int


@dataclass(frozen=True)
class Units:
    """The users of the marked rows."""

    of_rows: np.ndarray
    unusual: tuple[int, ...]
    """The largest, the smallest, and those whose rows span the most categories."""

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.of_rows)

    @property
    def count(self) -> int:
        return int(self.of_rows.max()) + 1


class Role(NamedTuple):
    """How a batch whose sums are compared is designed."""

    place: int | None = None
    """The record to leave out: the first (0), middle (1) or last (2), or a rare one (3 and up)."""
    gain: float = 1.0
    """The factor on its records' losses. Any but 1 is no real input, and so proves nothing."""
    scale: float = 1.0
    """The factor on their features, beside a gain."""
    size: int = 0
    """Its number of records, if that is to be unusual. On other data it has a usual one."""


@dataclass(frozen=True)
class RunSpec:
    """One run. The defaults are those of the watched run, which changes nothing."""

    script: Path
    arguments: tuple[str, ...]
    scratch: Path
    name: str = "watch"
    real: bool = False
    """Whether it runs in the real folder, and not in the sandbox."""
    stop_after: int | None = None
    threads: int | None = None
    processes: int | None = None
    """The ranks to start, as torchrun would."""
    apart: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The samplers for which several ranks have their own batches, with those ranks."""
    data_file: Path | None = None
    unit: str | None = None
    """The column of that file which names each row's user."""
    caches: tuple[Path, ...] = ()
    """The files and folders that are hidden from it, so that it makes them again."""
    is_offline: bool = False
    """Whether it may look up no host, so that a hidden file is not downloaded again."""
    turn: int = 0
    """The number of references before its own, each of which left out other records."""
    released: tuple[Path, ...] = ()
    seed: int | None = None
    """What holds all its randomness, in a paired run."""
    reference: str | None = None
    """The run to whose releases it is pinned."""
    samplers: frozenset[str] = frozenset()
    release_places: frozenset[str] = frozenset()
    private: frozenset[object] = frozenset()
    """The names of the tables that hold private records."""
    per_record: frozenset[object] = frozenset()
    """The draws that depend on a batch's size, which are held constant."""
    roles: Mapping[Key, Role] = field(default_factory=dict)
    gain_on: Literal["losses", "outputs", "features"] = "losses"
    """What a gain scales. The model's outputs serve where there is no backward pass, and features
    alone where the norms are computed without one."""
    pins_weights: bool = False
    """Whether the weights are pinned too, as where a batch's size is fixed and may be a divisor."""
    coins: Mapping[str, int] = field(default_factory=dict)
    """The places that toss one coin for each record, with the number of records."""
    sums_everything: bool = False
    """Whether there are neither batches nor models, so that any noised statistic is a release."""
    directions: frozenset[object] = frozenset()
    """The Gaussian draws that perturb the weights, as in zeroth order, and protect no sum."""
    other_tables: Mapping[int, set[bytes]] = field(default_factory=dict)
    """The fingerprints of the unmarked columns that get other records, by their length."""
    keeps_shapes: bool = False
    """Whether a batch of a fixed size must keep that, as under JAX."""
    rows: Mapping[Key, np.ndarray] = field(default_factory=dict)
    """Batches that are prescribed."""
    leave_out: bool = False
    other_batches: bool = False
    other_inputs: bool = False
    change: DataChange | None = None
    is_unusual: bool = False
    """Whether the new marked records may lie outside the script's domain: with other medians and a
    new word if all change, with a gap among copies, and with two outliers among a few."""
    copied: int = 0
    """Which of some unlike records is copied."""
    half: int | None = None
    """If only half of those records change: the even rows (0) or the odd ones (1)."""
    has_outlier: bool = False
    """Whether one record of the first batch has huge features."""
    trained: np.ndarray | None = None
    """Which marked rows are sampled."""
    flips: frozenset[str] = frozenset()
    """The lines whose branches take their other side."""
    distorted: frozenset[Dependency] = frozenset()
    """The data whose numbers are far from what they were, once they leave their tensors."""
    blanks: bool = False
    """Whether their arrays are all zero, or all NaN."""

    def file(self, suffix: str, name: str | None = None) -> Path:
        return self.scratch / f"{name or self.name}.{suffix}"


@dataclass
class NoisedStep:
    """The releases of one batch."""

    key: Key
    line: str = ""
    """Where its data are added to noise."""
    batches: tuple[Key, ...] = ()
    tables: tuple[object, ...] = ()
    rate: float | None = None
    """The rate of the Poisson draws behind its batches, if there is one behind each."""
    size: int = 0
    population: int = 0
    """The records that one rank's draw chooses from."""
    bin: Bin | None = None
    index: int = 0
    """Its place among the run's steps."""
    repeats: int = 1
    """The most times that it holds one record."""
    norms: int = 0
    """The fewest norms that one place took of its batch. It is counted in the first steps."""
    rounds: int = 1
    """How often its batch was used, each time on weights that the last use had changed."""
    chain: int = 0
    """The model that it trains. Steps have one chain if the later start from the earlier."""
    deviations: list[float] = field(default_factory=list)
    """The distinct deviations of its noise, as that was added."""
    scale: float = 0.0
    """The summed deviation of its noise, as that was used."""
    entries: int = 0
    uneven: bool = False
    """Whether the deviation varies within a tensor, so that only the least is known."""
    is_apart: bool = True
    """Whether the record that was to be left out could be told from the others."""
    is_finite: bool = True
    """Whether its sums are, if they are compared."""
    unnoised: str = ""
    """Where weights that it was computed with learned from data without noise."""
    sources: frozenset[Dependency] = frozenset()
    pooled: frozenset[Key] = frozenset()
    """The other steps whose shares of noise were added to its own before anything read them."""
    draws: int = 0
    """A checksum of how many numbers were drawn for it, and were not held."""
    claim: tuple[int, float, float] | None = None
    """The engine that accounted for it, with the noise multiplier and the rate that it was told."""
    squares: list[float] = field(default_factory=list)
    """For each deviation, the squared distance from the reference's sums, in units of the noise."""
    own_square: float = 0.0
    """The squared length of those sums themselves, on which their rounding depends."""
    as_means: list[float] = field(default_factory=list)
    """The squared share of the record that was left out, if the sum is a mean over the others: of
    the records' terms, or of those added to the last release."""
    projection: float = 0.0
    """That difference along one random direction, which is the same in every run."""
    rows: np.ndarray | None = None

    @property
    def is_sampled(self) -> bool:
        """Whether a Poisson draw chose its batch, whose size is then as private as its records."""
        return self.rate is not None and self.rate < 1

    @property
    def shift(self) -> float:
        return float(np.sqrt(sum(self.squares)))


@dataclass
class SampledTable:
    """Records from which batches were taken."""

    size: int
    root: object = None
    """The data set or tensor that it is a part of."""
    members: np.ndarray | None = None
    """Its rows in `root`."""
    uses: np.ndarray | None = None
    """The steps that each record was in."""
    taken: np.ndarray | None = None
    """The records that this rank ever picked, if it keeps only a part of what it draws."""
    disjoint_steps: int = 0
    """The steps before any record was used again."""
    digests: np.ndarray | None = None
    """Of each record's content, if all could be read."""
    first_cells: np.ndarray | None = None
    """The digests of its first column alone."""
    columns: set[bytes] = field(default_factory=set)
    """A digest of each whole column."""
    width: int = 0
    """The number of columns that were read."""
    is_distinctive: bool = False
    """Whether its records hold so many real numbers that no two are equal by chance."""


@dataclass
class Output:
    """A file that the run wrote, or a model that it held."""

    digests: dict[str, bytes] = field(default_factory=dict)
    """Of each tensor of weights."""
    others: dict[str, bytes] = field(default_factory=dict)
    """Of its other entries, or under "" of the whole file."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    sources: dict[str, frozenset[Dependency]] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)
    """Where data first reached a tensor without noise."""
    trained: set[str] = field(default_factory=set)
    """The tensors that a noised sum reached."""
    has_seed: bool = False
    """Whether it holds the seed or the state of the generator behind the noise."""
    is_noised: bool = False
    is_finite: bool = True
    is_file: bool = True
    sha256: str = ""


@dataclass
class Engine:
    """What an accountant of the script's own was told, and what it said."""

    earlier: list[Segment] = field(default_factory=list)
    """Its history from before this run."""
    history: list[Segment] = field(default_factory=list)
    clips: bool = False
    """Whether it belongs to an engine, which claims to clip whatever the loss is."""
    target: tuple[float, float] | None = None
    reported: tuple[float, float, int] | None = None
    """Its last epsilon, with its delta and the steps that had run by then."""


@dataclass
class Ledger:
    """All that a run recorded. It holds digests and distances, and no sum or record."""

    steps: list[NoisedStep] = field(default_factory=list)
    tables: dict[object, SampledTable] = field(default_factory=dict)
    outputs: dict[str, Output] = field(default_factory=dict)
    engines: list[Engine] = field(default_factory=list)
    poisson: dict[str, int] = field(default_factory=dict)
    """The number of Poisson draws at each place in the code."""
    release_places: set[str] = field(default_factory=set)
    """Where in the code sums are added to noise."""
    coins: dict[str, int] = field(default_factory=dict)
    """The places that tossed as many single coins before each step, with that number."""
    fingerprints: dict[int, set[bytes]] = field(default_factory=dict)
    """Those of the columns that were sampled, by their length."""
    has_unchanged_array: bool = False
    """Whether an array of NumPy's had its own records until it was sampled."""
    has_modules: bool = False
    """Whether a model of torch's was called."""
    empty_draws: list[Key] = field(default_factory=list)
    drawn_tables: set[object] = field(default_factory=set)
    """The tables that a Poisson draw picked from."""
    repeated_draw: str = ""
    """The line of a sampler that drew the same large batch twice."""
    noise_draws: dict[object, int] = field(default_factory=dict)
    """The number of Gaussian draws at each place that supplies a release's noise."""
    repeated_noise: tuple[str, bool] | None = None
    """The line of noise whose generator state was used before, and whether that was for noise."""
    exposed: set[object] = field(default_factory=set)
    """The places whose noise was also used apart from its sum."""
    presumed: set[object] = field(default_factory=set)
    """The places whose noise was added to an array that was only presumed to be a sum."""
    loose_noise: str = ""
    """The line of a draw during training that could not be followed."""
    has_other_noise: bool = False
    """Whether any draw could be noise on the records themselves, or on a model's activations."""
    per_record: set[object] = field(default_factory=set)
    seeds: set[int] = field(default_factory=set)
    """Those of the generators behind the noise and the batches."""
    branches: dict[str, frozenset[Dependency]] = field(default_factory=dict)
    tests: dict[str, int] = field(default_factory=dict)
    """A hash of the plain floats that each line of the user's code branched on."""
    inputs: dict[object, bytes] = field(default_factory=dict)
    """A digest of the first input of a model, or the first batch of a table, at each source."""
    marked: dict[int, np.ndarray] = field(default_factory=dict)
    """For each length of marked data, the digests of its first column's rows."""
    units: Units | None = None
    unit: str = "record"
    """What the claim is taken to protect."""
    strategy: np.ndarray | None = None
    """The strategy matrix of correlated noise, with columns of length 1."""
    is_correlated: bool = False
    has_counts: bool = False
    """Whether a marked column was taken for a category, but may hold amounts, such as ages."""
    replaced: int = 0
    replaced_rows: int = 0
    """The marked records that were replaced, and all the rows of their users."""
    kept: int = 0
    """The marked records, chosen at random, that stay as they are when all the others change."""
    unchanged: int = 0
    """Those, and the ones that stay for their label or for a missing value."""
    opened: set[Path] = field(default_factory=set)
    """The user's files that it read, and that could hold its records or their statistics."""
    early_files: set[Path] = field(default_factory=set)
    """The files that it wrote before its first step."""
    planted: int = 0
    """The identical records that a gauge added."""
    loaded: list[str] = field(default_factory=list)
    read_out: dict[Dependency, str] = field(default_factory=dict)
    """The data from which a number left its tensor, as to be printed, with the line."""
    exports_arrays: bool = False
    """Whether whole arrays of such numbers did."""
    noised_statistic: str = ""
    """The line of noise that was added to a statistic of the marked data, before training."""
    rounding: float = 2.0**-23
    """The coarsest relative precision at which data were computed on."""
    has_backward: bool = False
    is_amplified: bool = False
    """Whether any gain was applied."""
    is_compiled: bool = False
    is_interpreted: bool = False
    """Whether it used JAX."""
    stopped: bool = False
    printed: bytes = b""
    peak_bytes: int = 0
    on_accelerator: bool = False
    is_sealed: bool = True
    """Whether the kernel kept it from changing any file."""
    processes: int = 1
    drawn: dict[str, tuple[bytes, int | None]] = field(default_factory=dict)
    """A digest of all that each sampler drew on one rank, and its seed."""
    apart: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The samplers for which several ranks have their own batches, with those ranks."""
    tied_draw: str = ""
    """The line of such a sampler, if ranks seed it alike."""
    shared_noise: tuple[bool, str] | None = None
    """Whether two ranks add the very same noise to different sums, or only overlap; and where."""
    joins_gradients: bool = False
    """Whether gradients of several ranks' batches meet in one sum."""
    copies: tuple[int, int] = (1, 1)
    """The least and the most ranks whose own Poisson draws can pick one record."""
    shared_records: int = 0
    """A few records that are equal to another rank's."""
    libraries: tuple[str, ...] = ()
    failure: str | None = None
