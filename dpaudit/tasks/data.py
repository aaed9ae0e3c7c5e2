"""The built-in data sets, and the user's own, as arrays. Nothing is downloaded."""

import collections
import gzip
import importlib.util
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpaudit.core.errors import AuditError
from dpaudit.readers import files
from dpaudit.readers.examples import Labelled

_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_WORDS, _TOKENS = 1000, 32
_CIFAR_RECORD = 1 + 3 * 32 * 32
_CIFAR_FILES = (
    "It needs data_batch_1.bin to data_batch_5.bin, unpacked from cifar-10-binary.tar.gz."
)


@dataclass(frozen=True)
class Examples:
    """A data set as arrays, with notes on how it was read."""

    inputs: np.ndarray
    """[N, ...]. Pixels stay bytes until rows are chosen, and then run from 0 to 1."""
    targets: np.ndarray
    """[N, ...]: class indices, or whatever a custom loss takes."""
    notes: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: np.ndarray) -> "Examples":
        inputs = self.inputs[rows]
        inputs = inputs / np.float32(255) if inputs.dtype == np.uint8 else inputs
        return Examples(inputs, self.targets[rows], self.notes, self.read)


class Split(NamedTuple):
    """A data set's three parts: for private training, for accuracy, and for public use."""

    private: Examples
    held_out: Examples
    public: Examples


def digits(folder: str | None) -> Examples:
    """1,797 handwritten digits of 8 x 8 pixels, from scikit-learn, which is slow to import."""
    package = importlib.util.find_spec("sklearn")
    assert package is not None and package.origin is not None
    path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    table = np.loadtxt(path, delimiter=",")
    return checked(table[:, :-1] / 16, table[:, -1].astype(int))


def randhie(folder: str | None) -> Examples:
    """20,190 records of the RAND Health Insurance Experiment, from statsmodels."""
    from statsmodels.datasets import randhie

    data = randhie.load_pandas()
    return checked(standardised(data.exog.to_numpy()), data.endog.to_numpy() > 1)


def fashion_mnist(folder: str | None) -> Examples:
    """60,000 pictures of clothes, of 28 x 28 pixels."""
    place = Path(folder) if folder else _FASHION_MNIST
    images, labels = (_idx(place, f"train-{name}-ubyte") for name in ("images-idx3", "labels-idx1"))
    if images.ndim != 3 or labels.shape != images.shape[:1]:
        raise AuditError(
            f"task.folder: {place} has images of the shape {images.shape}, and labels of "
            f"{labels.shape}."
        )
    return checked(images.reshape(len(images), -1) / np.float32(255), labels)


def cifar_10(folder: str | None) -> Examples:
    """50,000 colour pictures of 32 x 32 pixels, from the binary version's training files."""
    if folder is None:
        raise AuditError(f"task.folder: name the folder of CIFAR-10. {_CIFAR_FILES}")
    places = Path(folder), Path(folder, "cifar-10-batches-bin")
    place = next((one for one in places if any(one.glob("data_batch_[1-5].bin"))), None)
    if place is None:
        pickles = "data_batch_1", "cifar-10-batches-py"
        is_python = any(Path(folder, name).exists() for name in pickles)
        found = (
            "the Python version, whose pickles are never loaded" if is_python else "no such file"
        )
        raise AuditError(f"task.folder: {folder} holds {found}. {_CIFAR_FILES}")
    paths = sorted(place.glob("data_batch_[1-5].bin"))
    records = np.concatenate([_cifar_records(path) for path in paths])
    images = records[:, 1:].reshape(-1, 3, 32, 32)
    read = f"{len(records):,} pictures from {', '.join(path.name for path in paths)} in {place}."
    short = [f"{place} holds {len(records):,} training pictures, and CIFAR-10 has 50,000."]
    return Examples(images, records[:, 0].astype(np.int64), short * (len(records) < 50_000), [read])


def _cifar_records(path: Path) -> np.ndarray:
    """[N, 3073]: each a label, and then the red, the green and the blue pixels."""
    with files.opened(path) as file:
        raw = np.frombuffer(file.read(10_000 * _CIFAR_RECORD + 1), np.uint8)
    files.require_at_most(path, -(-len(raw) // _CIFAR_RECORD), 10_000, "pictures")
    if len(raw) % _CIFAR_RECORD or raw[::_CIFAR_RECORD].max() > 9:
        raise AuditError(
            f"task.folder: {path} is cut short, or is no binary file of CIFAR-10, whose records "
            f"are {_CIFAR_RECORD:,} bytes that start with a label from 0 to 9."
        )
    return raw.reshape(-1, _CIFAR_RECORD)


def python_docs(folder: str | None) -> Examples:
    """The language reference that comes with Python, in pieces of 32 words, each with the next.

    The 999 commonest words and marks have their own numbers, and all the others are 0.
    """
    from pydoc_data.topics import topics

    words = re.findall(r"[a-z]+|[.,:;]", " ".join(dict.fromkeys(topics.values())).lower())
    common = collections.Counter(words).most_common(_WORDS - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    tokens = np.array([numbers.get(word, 0) for word in words])
    pieces = tokens[: len(tokens) - len(tokens) % (_TOKENS + 1)].reshape(-1, _TOKENS + 1)
    return checked(pieces[:, :-1], pieces[:, 1:])


BUILT_IN: dict[str, Callable[[str | None], Examples]] = {
    "digits": digits,
    "randhie": randhie,
    "fashion-mnist": fashion_mnist,
    "cifar-10": cifar_10,
    "python-docs": python_docs,
}


def _idx(folder: Path, name: str) -> np.ndarray:
    path = next((p for p in (folder / name, folder / f"{name}.gz") if p.is_file()), None)
    if path is None:
        raise AuditError(
            f"task.folder: there is no {name} in {folder}. Install Debian's dataset-fashion-mnist, "
            "or name the folder that holds the IDX files."
        )
    with files.opened(path) as file:
        source: Any = gzip.open(file) if path.suffix else file  # noqa: SIM115
        if len(head := source.read(4)) < 4 or head[:3] != b"\0\0\x08" or not 1 <= head[3] <= 4:
            raise AuditError(f"task.folder: {path} is not an IDX file of bytes.")
        shape = np.frombuffer(source.read(4 * head[3]), ">u4", head[3]).tolist()
        files.require_at_most(path, size := math.prod(shape), files.MOST_CELLS, "numbers")
        if len(raw := source.read(size + 1)) != size or not size:
            raise AuditError(f"task.folder: {path} is not a whole IDX file of the shape {shape}.")
        return np.frombuffer(raw, np.uint8).reshape(shape)


def standardised(inputs: np.ndarray) -> np.ndarray:
    """`inputs` with each feature scaled to mean 0 and, unless it is constant, variance 1."""
    spread = inputs.std(axis=0)
    return (inputs - inputs.mean(axis=0)) / np.where(spread > 0, spread, 1)


def from_file(found: Labelled) -> Examples:
    return replace(checked(found.inputs, found.labels), notes=found.warnings, read=[found.read])


def from_object(data: Any) -> Examples:
    """The examples in a pair (inputs, targets) of arrays or tensors, or a data set of pairs."""
    try:
        if not (isinstance(data, tuple | list) and len(data) == 2):
            pairs = [data[i] for i in range(len(data))]
            data = [np.stack([_array(pair[k]) for pair in pairs]) for k in (0, 1)]
        inputs, targets = map(_array, data)
    except (TypeError, ValueError, KeyError, IndexError) as error:
        raise AuditError(
            f"data: expected (inputs, targets) or a Dataset of such pairs ({error})."
        ) from error
    return checked(inputs, targets)


def _array(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def checked(inputs: np.ndarray, targets: np.ndarray) -> Examples:
    """The arrays as examples, with integers as int64. Raises unless finite and of one length."""
    if inputs.ndim == 0 or inputs.shape[:1] != targets.shape[:1] or inputs.size == 0:
        raise AuditError(
            f"task.data: inputs of shape {inputs.shape} do not match targets of {targets.shape}."
        )
    converted = []
    for name, values in (("input", inputs), ("target", targets)):
        if values.dtype.kind not in "biuf":
            raise AuditError(f"task.data: each {name} must be numeric, not {values.dtype}.")
        with np.errstate(over="ignore"):
            values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=False)
        if not (finite := np.isfinite(values).reshape(len(values), -1).all(axis=1)).all():
            raise AuditError(
                f"task.data: the {name} at index {finite.argmin()} is NaN or infinite."
            )
        converted.append(np.ascontiguousarray(values))
    return Examples(converted[0].reshape(len(inputs), *inputs.shape[1:] or (1,)), converted[1])
