"""The files that a run writes, the models that it holds, and the weights that it loads."""

import contextlib
import dataclasses
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dpaudit.readers.pickled_values import ATTRIBUTES
from dpaudit.tracing.ledger import OTHER_SUFFIXES, Dependency, Output, holds_records
from dpaudit.tracing.watch import labels, memory, saved_files
from dpaudit.tracing.watch.labels import Label
from dpaudit.tracing.watch.linear import Linear
from dpaudit.tracing.watch.models import Models
from dpaudit.tracing.watch.state import (
    WatchState,
    around,
    as_array,
    digest,
    is_users_file,
    when_imported,
)

_MOST_FILES, _MOST_SEEDS, _LARGEST_TEXT = 1000, 10_000, 1 << 16


class Outputs:
    def __init__(self, state: WatchState, linear: Linear, models: Models) -> None:
        self.state, self.linear, self.models = state, linear, models
        self.tables = linear.releases.batches.tables.whole_tables
        self.labels: dict[bytes, Label | None] = {}
        """Of each tensor that was saved, by its digest."""
        self.exported: set[torch.Size] = set()
        """The shapes of trained weights that left torch, as for NumPy or a pickle."""
        self.written: dict[Path, None] = {}

    def watch(self) -> None:
        around(torch, "save", self._save)
        around(safetensors.torch, "save_file", self._save)
        around(torch, "load", self._load)
        around(safetensors.torch, "safe_open", self._load)
        for name in ("numpy", "tolist", "__reduce_ex__"):
            around(Tensor, name, self._export)
        sys.addaudithook(self._audit)
        when_imported("pandas", lambda: around(sys.modules["pandas"], "read_parquet", self._read))

    def _read(self, read: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        """Native code opens the file, which no hook would see."""
        if isinstance(path, str | os.PathLike) and not self.state.is_busy:
            self._note_read(Path(path))
        return read(path, *args, **kwargs)

    def _export(self, export: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        label = None if self.state.is_busy else labels.label_of(tensor)
        if label and label.chains and not labels.is_data(label) and tensor.numel() > 1:
            with self.state.busy():
                self._closed(labels.unwrapped(tensor))
            self.exported.add(tensor.shape)
        return export(tensor, *args, **kwargs)

    def recognise(self, tensor: Any) -> None:
        """Weights that come back get their label. Others of their shape may be made from them."""
        if getattr(tensor, "shape", None) in self.exported and not labels.label_of(tensor):
            with self.state.busy():
                alike = labels.of_source(Dependency("weights", line=self.state.line()))
                labels.note_of(tensor).label = self.labels.get(digest(tensor)) or alike

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and not self.state.is_busy:
            self._note(args[0])
        elif event == "open" and isinstance(args[0], str | os.PathLike) and not self.state.is_busy:
            self._note_read(Path(args[0]))
        elif event == "os.rename":
            self._note(args[1])

    def _note_read(self, path: Path) -> None:
        opened = self.state.ledger.opened
        if (holds_records(path) or path.suffix in OTHER_SUFFIXES) and len(opened) < _MOST_FILES:
            whole = path.absolute()
            if is_users_file(str(whole)) and whole not in self.written:
                opened.add(self._named(whole))

    def _named(self, path: Path) -> Path:
        here = self.state.folder  # It may be a copy of the real one.
        return path.relative_to(here) if path.is_relative_to(here) else path

    def _note(self, name: Any) -> None:
        if isinstance(name, str | bytes | os.PathLike):
            self.written[path := Path(os.fsdecode(name)).absolute()] = None
            if not self.state.ledger.steps:
                self.state.ledger.early_files.add(self._named(path))

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.state.is_busy:
            return save(*args, **kwargs)
        saved, place, *_ = [*args, *kwargs.values()]
        if isinstance(place, str | os.PathLike):  # Native code writes it, which no hook would see.
            sys.audit("open", os.fspath(place), "w", os.O_WRONLY)
        with self.state.busy():
            for tensor in labels.tensors_in(saved, 7):
                self._closed(tensor)
            return save(*args, **kwargs)

    def _closed(self, tensor: Tensor) -> bytes:
        """A tensor's digest, under which its label is kept."""
        self.linear.use(tensor)
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            return b""
        found, label = digest(tensor), labels.label_of(tensor)
        self.labels[found] = label and label._replace(batches=frozenset())
        return found

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, place = load(*args, **kwargs), next(iter([*args, *kwargs.values()]))
        place = place if isinstance(place, str | os.PathLike) else getattr(place, "name", None)
        if self.state.is_busy:
            return result
        with self.state.busy():  # What was saved in this run comes back with its label.
            for tensor in labels.tensors_in(result, 7) if self.labels else ():
                labels.note_of(tensor).label = self.labels.get(digest(tensor))
        if not isinstance(place, str | os.PathLike):
            return result
        is_weights = load.__name__ == "safe_open" or _has_weights(result)
        name = "/".join(p for p in Path(place).parts if p.startswith("models--")).removeprefix(
            "models--"
        )
        name, loaded = name.replace("--", "/") or Path(place).name, self.state.ledger.loaded
        if is_weights and Path(place).absolute() not in self.written and name not in loaded:
            loaded.append(name)
        return result

    def finish(self, changed: Iterable[Path]) -> None:
        """Put the run's weights in its ledger. `changed` are the files that its sandbox saw."""
        spec, ledger = self.state.spec, self.state.ledger
        held = dict(self._held())
        paths = {
            path for path in (*self.written, *changed) if path.is_file() and not _is_cache(path)
        }
        paths = {
            p for p in paths if not p.is_relative_to(spec.scratch) or p.is_relative_to(Path.cwd())
        }
        paths.discard(spec.data_file and spec.data_file.absolute())
        if spec.released:
            places = [place.absolute() for place in spec.released]
            paths = {path for path in paths if any(map(path.is_relative_to, places))}
        for path in sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path))[-_MOST_FILES:]:
            is_inside = path.is_relative_to(self.state.folder)
            name = str(path.relative_to(self.state.folder)) if is_inside else path.name
            ledger.outputs[name] = self._of_file(path)
        files = [one for one in ledger.outputs.values() if one.digests]
        if not any(one.is_noised for one in files) and not (spec.released and paths):
            noised = {name: one for name, one in held.items() if one.is_noised}
            ledger.outputs |= noised if noised or files else held

    def _held(self) -> Iterable[tuple[str, Output]]:
        if self.models.arrays:
            found = self._weights(self.models.arrays, self._closed)
            yield "the model", dataclasses.replace(found, is_file=False)
        for index, (model, used) in enumerate(self.models.called.values()):
            own = self._state(model)
            found = self._weights({_short(k): v for k, v in own.items()}, self._closed)
            if not found.is_noised and any(
                used[k] is not v for k, v in model.named_parameters() if k in used
            ):
                found = self._weights(used, self._closed)  # It was called on weights from outside.
            found.is_file = False
            yield f"the model {type(model).__name__}{f' ({index + 1})' * bool(index)}", found

    def _of_file(self, path: Path) -> Output:
        with path.open("rb") as file:
            whole = hashlib.file_digest(file, "sha256").digest()
        entries, states = saved_files.read(path)
        tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
        own = {id(tensor) for state in states.values() for tensor in state.values()}
        if not states:  # A whole module, or bare tensors: those that noise reached are weights.
            is_reached = [self._is_trained(tensor) for tensor in tensors.values()]
            is_held = [digest(tensor) in self.of_models for tensor in tensors.values()]
            own = {
                id(t)
                for t, r, h in zip(tensors.values(), is_reached, is_held, strict=True)
                if h or (r and len(tensors) < 64 and not any(is_held))
            }
        found = self._weights({_short(k): t for k, t in tensors.items() if id(t) in own}, digest)
        if not found.is_noised and any(map(self.tables.holds, tensors.values())):
            is_model = self.of_models & {*found.digests.values()}
            found, own = (found, own) if is_model else (Output(), set())  # It is a file of records.
        for key, value in entries.items():
            if id(value) not in own and isinstance(value, Tensor | float | int | str):
                owner = entries.get(key.partition(f"/{ATTRIBUTES}")[0])
                is_state = id(owner) in own or (
                    own and "_extra_state" in key
                )  # It loads with them.
                (found.digests if is_state else found.others)[_short(key)] = digest(value)
        found.sha256, found.has_seed = whole.hex(), any(map(self._is_seed, entries.values()))
        if not entries and path.stat().st_size < _LARGEST_TEXT and not saved_files.is_binary(path):
            found.has_seed = self._is_seed(path.read_bytes().decode("latin-1"))
        if not entries:  # With no model to judge in its place, a binary file may hold the weights.
            is_judged = not self.state.ledger.has_modules and saved_files.is_binary(path)
            (found.digests if is_judged else found.others)[""] = whole
        return found

    def _label(self, tensor: Tensor) -> Label | None:
        return self.labels.get(digest(tensor)) or memory.recall(as_array(tensor))

    def _is_trained(self, tensor: Tensor) -> bool:
        """With no model to tell them by, any array of fractions may be weights."""
        if self.state.ledger.has_modules:
            return bool((self._label(tensor) or Label()).chains)
        return tensor.is_floating_point()

    def _is_seed(self, entry: Any) -> bool:
        """A seed may be in a tensor or a text. The state of torch's generators begins with one."""
        numbers = {entry} if isinstance(entry, int) else set()
        if isinstance(entry, Tensor) and entry.dtype == torch.uint8 and entry.dim() == 1:
            numbers = {int.from_bytes(entry[:8].numpy().tobytes(), sys.byteorder)}
        elif isinstance(entry, Tensor) and entry.dtype == torch.int64:
            numbers = set(entry.reshape(-1)[:_MOST_SEEDS].tolist())
        elif isinstance(entry, Tensor) and entry.dtype == torch.uint32 and entry.shape == (2,):
            high, low = entry.tolist()  # A key of JAX's.
            numbers = {high << 32 | low}
        elif isinstance(entry, str):
            words = re.findall(r"(?<![0-9a-f])[0-9a-f]{1,20}(?![0-9a-f])", entry.lower())
            numbers = {int(w, 16) for w in words} | {int(w) for w in words if w.isdecimal()}
        seeds = self.state.ledger.seeds | self.state.secrets
        long = [number for number in numbers if number >> 40][:100]  # A rank may add to its seed.
        return bool(numbers & seeds) or any(abs(a - b) < 1 << 16 for a in long for b in seeds)

    @property
    def of_models(self) -> set[bytes]:
        return {
            digest(t)
            for model, _ in self.models.called.values()
            for t in self._state(model).values()
        }

    def _state(self, model: torch.nn.Module) -> dict[str, Tensor]:
        if self.state.is_rank:  # A sharded model's state dict may wait for the other ranks.
            named = (*model.named_parameters(), *model.named_buffers())
            return {key: labels.local(one) for key, one in named}
        return {key: one for key, one in model.state_dict().items() if isinstance(one, Tensor)}

    def _weights(self, tensors: Mapping[str, Tensor], digested: Callable[..., bytes]) -> Output:
        found = Output()
        for name, tensor in tensors.items():
            found.digests[name], found.shapes[name] = digested(tensor), tuple(tensor.shape)
            if found.digests[name] and (label := self._label(tensor)):
                found.is_noised |= bool(label.chains)
                found.trained |= {name} if label.chains else set()
                found.sources[name], found.lines[name] = label.sources, label.line
            with contextlib.suppress(RuntimeError, NotImplementedError):
                found.is_finite &= not bool(tensor.isnan().any())
        return found


def _short(key: str) -> str:
    """A tensor's name without what wrappers add."""
    return key.replace("_module.", "").replace("_orig_mod.", "")


def _has_weights(loaded: Any) -> bool:
    if isinstance(loaded, torch.nn.Module):
        return True
    return isinstance(loaded, Mapping) and any(
        (isinstance(value, Tensor) and ("." in str(key) or key in ("weight", "bias")))
        or _has_weights(value)
        for key, value in loaded.items()
    )


def _is_cache(path: Path) -> bool:
    is_system = path.parts[1] in ("proc", "dev", "sys") and path.parts[2] != "shm"
    return is_system or path.suffix == ".lock" or bool({"__pycache__", ".cache"} & set(path.parts))
