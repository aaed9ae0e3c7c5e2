"""Reading any outputs as columns of numbers, each named by the source that gives it."""

import collections
import contextlib
import datetime
import decimal
import enum
import io
import keyword
import logging
import numbers
import os
import random
import re
import types
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from dpaudit.blackbox.searched import source, tables
from dpaudit.blackbox.searched.source import literal

_DEEPEST, _MOST_PARTS, _MOST_FEATURES = 40, 20_000, 40_000
_MOST_ELEMENTS, _MOST_KEYS, _MOST_CELLS = 16_384, 2048, 20_000_000
_SHORT = 32
"""Anything longer may be a sample of rows, whose order means nothing."""
_NUMBERS = r"[float(n) for n in re.findall(r'-?\d+\.?\d*(?:[eE][-+]?\d+)?', {})]"
_WORDS = r"re.findall(r'[^\W\d]+', {})"
_READABLE = re.compile(
    r"(?<!\d)(\d*\.\d+(e[-+]?\d+)?|\d{8,}\b)|\w{8}(-\w{4}){3}-\w{12}", re.IGNORECASE
)
"""Long numbers and UUIDs."""
_TOKEN = re.compile(
    r"[A-Za-z\d+/]{6,}=+|[A-Za-z\d+/]{8,}|(?s:.{0,8}[\0-\x08\x0e-\x1f\x7f-\x9f].{0,8})"
)
_UNUSED_LABELS = "[getattr(axis, 'categories', getattr(axis, 'levels', 0)) for axis in {}.axes]"
_PREDICTIONS = ("predict_proba", "decision_function", "predict", "transform")
_GENERATORS = np.random.Generator, np.random.RandomState, np.random.SeedSequence, random.Random
_SEED = re.compile(r"""(?<![a-z])(seed|random_state)_?["'\]]*\s*[=:]\s*"?\d""", re.IGNORECASE)
_NO_DATA = (
    *(type(None), type, types.ModuleType, types.BuiltinFunctionType, np.ufunc, np.dtype),
    *(*_GENERATORS, logging.Logger),
)
_CONTAINERS = (int, float, str, list, tuple, dict, set, frozenset, BaseException)
_CONVERSIONS: list[tuple[Any, str]] = [
    (BaseException, "{}.args"),
    (enum.Enum | uuid.UUID | os.PathLike | pd.Interval | pd.Period | np.datetime64, "str({})"),
    (bytes | bytearray, "{}.decode('latin1')"),
    (decimal.Decimal | numbers.Real, "float({})"),
    (numbers.Complex, "({0}.real, {0}.imag)"),
    (datetime.date, "pd.Timestamp({}).timestamp()"),
    (datetime.timedelta, "{}.total_seconds()"),
    (io.StringIO | io.BytesIO, "{}.getvalue()"),
    (set | frozenset, "sorted({}, key=repr)"),
    (
        pd.Index | collections.abc.MappingView | collections.deque | range,
        "list({})",
    ),
]
_BY_METHOD = {
    "state_dict": "{}.state_dict()",
    "detach": "{}.detach().cpu().double().numpy()",
    "toarray": "({0}.toarray(), {0}.nnz, {0}.tocoo().row, {0}.tocoo().col)",
    "to_pandas": "{}.to_pandas()",
    "__array__": "np.asarray({})",
}


@dataclass
class Features:
    """The features of `size` outputs. One is NaN for an output that lacks it."""

    size: int
    names: dict[str, Any]
    """What their source may name."""
    record: Mapping[Any, Any]
    """The record that differs, by its columns' names, if the data are a table."""
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    truths: set[str] = field(default_factory=set)
    """The features that are true or false."""
    summaries: set[str] = field(default_factory=set)
    """Those that add nothing to a sum of the others."""
    costly: set[str] = field(default_factory=set)
    """Those that take pandas to compute, which can be slower than the function itself."""
    unread: list[str] = field(default_factory=list)
    """The kinds of thing in the outputs that were passed over, and could hold a leak."""
    holds_seed: bool = False
    """Whether they hold a generator, or a number that is called a seed."""
    _parts: int = 0
    _seen: dict[tuple[int, ...], Any] = field(default_factory=dict)

    @classmethod
    def of(cls, outputs: Sequence[Any], names: dict[str, Any], record: Any = None) -> "Features":
        found = cls(len(outputs), names, record or {})
        found._read("output", list(outputs), np.arange(len(outputs)), 0)
        return found

    def _add(self, name: str, rows: np.ndarray, values: Any, is_truth: bool = False) -> None:
        if name not in self.columns:
            if len(self.columns) >= max(256, min(_MOST_FEATURES, _MOST_CELLS // self.size)):
                return self._pass_over("very many parts")
            self.columns[name] = np.full(self.size, np.nan)
        self.columns[name][rows] = values
        if is_truth:
            self.truths.add(name)

    def _pass_over(self, what: str) -> None:
        if what not in self.unread:
            self.unread.append(what)

    def _read(self, name: str, values: list[Any], rows: np.ndarray, depth: int) -> None:
        """`values` are those of the expression `name`, in the outputs `rows`."""
        self.holds_seed |= isinstance(values[0], _GENERATORS) and not isinstance(
            values[0], random.SystemRandom
        )
        if isinstance(values[0], int | np.integer | str) and not isinstance(values[0], bool):
            self.holds_seed |= bool(_SEED.search(f"{name[-20:]}={values[0]}"[:10_000]))
        if all(value is values[0] for value in values) and not np.isscalar(values[0]):
            return  # One object is in all of them, and so tells nothing that its presence does not.
        if not np.isscalar(values[0]) and values[0] is not None:
            if (key := (hash(tuple(map(id, values))), hash(rows.tobytes()))) in self._seen:
                return  # By another path, as from a child back to its parent.
            self._seen[key] = values  # Held, so that no later object gets their ids.
        self._parts += 1
        if depth > _DEEPEST or self._parts > _MOST_PARTS:
            return self._pass_over("very many parts")
        groups = _grouped(list(map(type, values)))
        doubles = {float, np.float64} if float in groups and np.float64 in groups else set()
        for kind, places in groups.items():
            if len(groups) > 1 and kind not in doubles:  # Those two are the same number.
                is_kind = np.isin(np.arange(len(rows)), places)
                self._add(f"type({name}).__name__ == {kind.__name__!r}", rows, is_kind, True)
            some = values if len(groups) == 1 else [values[place] for place in places]
            try:
                self._read_alike(name, some, rows[places], depth + 1)
            except Exception:  # The user's own classes can fail in any way.
                self._pass_over(f"a {kind.__name__}")

    def _converted(
        self, template: str, name: str, values: list[Any], rows: np.ndarray, depth: int
    ) -> None:
        convert = source.function(template.format("output"), self.names)
        self._read(template.format(name), list(map(convert, values)), rows, depth)

    def _read_alike(self, name: str, values: list[Any], rows: np.ndarray, depth: int) -> None:
        first, rest = values[0], (name, values, rows, depth)
        if isinstance(first, _NO_DATA) or first is pd.NA or first is pd.NaT:
            return None
        if isinstance(first, _CONTAINERS) and any(getattr(one, "__dict__", 0) for one in values):
            self._attributes(*rest)  # A subclass can carry more than its contents.
        if isinstance(first, np.ma.MaskedArray):
            self._converted("np.ma.getmaskarray({})", *rest)
            return self._converted("np.asarray({})", *rest)
        if isinstance(first, int | float | np.bool_ | np.integer | np.floating):
            return self._numbers(name, rows, np.array(values, float))
        if isinstance(first, str):
            return self._texts(*rest)
        if isinstance(first, np.ndarray):
            return self._arrays(*rest)
        if isinstance(first, pd.DataFrame | pd.Series):
            return self._frames(*rest)
        if isinstance(first, Mapping):
            return self._mappings(*rest)
        if isinstance(first, list | tuple):
            return self._sequences(*rest)
        for kind, template in _CONVERSIONS:
            if isinstance(first, kind):
                return self._converted(template, *rest)
        for method, template in _BY_METHOD.items():
            if callable(getattr(type(first), method, None)):
                return self._converted(template, *rest)
        return self._objects(*rest)

    def _numbers(self, name: str, rows: np.ndarray, values: np.ndarray) -> None:
        self._add(name, rows, values)
        if (is_nan := np.isnan(values)).any():
            self._add(f"np.isnan({name})", rows, is_nan, True)

    def _commonest(self, items: Iterator[Any], most: int) -> list[Any]:
        most = max(16, min(most, _MOST_CELLS // 8 // self.size))
        return [item for item, count in collections.Counter(items).most_common(most) if count > 1]

    def _texts(self, name: str, values: list[str], rows: np.ndarray, depth: int) -> None:
        codes, distinct = pd.factorize(np.array(values, object))
        for code in self._commonest(iter(codes.tolist()), 256):
            self._add(f"{name} == {literal(str(distinct[code]))}", rows, codes == code, True)
        self._add(f"len({name})", rows, list(map(len, values)))
        if len(distinct) > 1 and "re.findall" not in name and max(map(len, distinct)) > 1:
            if values[0].lstrip()[:1] in ("{", "["):
                with contextlib.suppress(ValueError):
                    return self._converted("json.loads({})", name, values, rows, depth)
            if _is_encoded(values):
                self._pass_over("encoded text or bytes")
            for template in (_NUMBERS, _WORDS):
                self._converted(template, name, values, rows, depth)

    def _arrays(self, name: str, values: list[np.ndarray], rows: np.ndarray, depth: int) -> None:
        if fields := values[0].dtype.names:
            for one in fields:
                self._read(f"{name}[{one!r}]", [value[one] for value in values], rows, depth)
            return
        if len(kinds := {value.dtype for value in values}) > 1:
            self._converted("{}.dtype.str", name, values, rows, depth)
        if any(kind.kind not in "biuf" for kind in kinds):
            return self._converted("{}.tolist()", name, values, rows, depth)
        groups = _grouped([value.shape for value in values])
        self._add(f"{name}.size", rows, [value.size for value in values])
        if len(groups) > 1:
            self._converted("{}.shape", name, values, rows, depth)
        is_sample = values[0].ndim in (1, 2) and max(shape[:1] for shape in groups) > (_SHORT,)
        for shape, places in groups.items():
            stack = np.array([values[place] for place in places], float).reshape(len(places), -1)
            most = _MOST_ELEMENTS if len(groups) < 4 else _SHORT
            if stack.shape[1] > most and len(groups) < 4:
                self._pass_over("a very large array")
            for flat, index in zip(range(most), np.ndindex(shape), strict=False):
                element = f"{name}[{', '.join(map(str, index)) or '()'}]"
                self._numbers(element, rows[places], stack[:, flat])
            for summary in ("min", "max", "sum") if stack.shape[1] > 1 else ():
                self.summaries.add(f"{name}.{summary}()")
                self._numbers(f"{name}.{summary}()", rows[places], getattr(stack, summary)(1))
            if len(groups) > 1 and stack.size:
                self._numbers(f"{name}.flat[-1]", rows[places], stack[:, -1])
        if is_sample and values[0].shape[1:] <= (tables.MOST_COLUMNS,):
            self._converted("pd.DataFrame({})", name, values, rows, depth)

    def _frames(self, name: str, values: list[Any], rows: np.ndarray, depth: int) -> None:
        self._add(f"len({name})", rows, lengths := list(map(len, values)))
        is_series = isinstance(values[0], pd.Series)
        if not name.startswith("pd.DataFrame("):  # Otherwise its cells are read already.
            is_labelled = not all(isinstance(value.index, pd.RangeIndex) for value in values)
            templates = [
                "{}.attrs",
                "str([axis.names for axis in {}.axes])",
                "str({}.name)" if is_series else "str(list({}.dtypes))",
            ]
            templates += ["{}.index.to_numpy()", _UNUSED_LABELS] * is_labelled
            templates += ["{}.cat.categories"] * (is_series and values[0].dtype == "category")
            if max(lengths) <= _SHORT or (is_labelled and values[0].index.dtype.kind != "i"):
                templates.append("{}.to_dict()")
            elif is_series:
                templates.append("{}.to_numpy()")
            else:  # The first rows and the last show how they are sorted.
                templates.append("{}.iloc[[0, -1]].to_numpy(object).tolist()" * (min(lengths) > 0))
            for template in filter(None, templates):
                self._converted(template, name, values, rows, depth)
        if is_series:
            return None
        groups = _grouped([tuple(value.columns) for value in values])
        if len(groups) > 1:
            self._converted("list({}.columns)", name, values, rows, depth)
        for columns, places in groups.items():
            if len(columns) > tables.MOST_COLUMNS:
                self._pass_over("a very wide table")
            for feature, found in tables.features(
                name, [values[place] for place in places], self.record
            ):
                self.costly.add(feature)
                self._add(feature, rows[places], found)

    def _mappings(self, name: str, values: list[Any], rows: np.ndarray, depth: int) -> None:
        self._add(f"len({name})", rows, list(map(len, values)))
        keys = collections.Counter(key for value in values for key in value)
        if any(literal(key) is None or key != key for key in keys):
            template = "{{str(key): value for key, value in {}.items()}}"
            return self._converted(template, name, values, rows, depth)
        if len(keys) > _MOST_KEYS:
            self._pass_over("a dict with very many keys")
        if len(set(map(tuple, values))) > 1:  # Their order can tell too.
            self._converted("list({})", name, values, rows, depth)
        for key, _ in keys.most_common(_MOST_KEYS):
            has = self._present(f"{literal(key)} in {name}", rows, [key in one for one in values])
            inner = [values[place][key] for place in has]
            self._read(f"{name}[{literal(key)}]", inner, rows[has], depth)

    def _present(self, test: str, rows: np.ndarray, has: list[bool]) -> np.ndarray:
        """The places that have a part, which is a feature unless all do."""
        if not all(has):
            self._add(test, rows, has, True)
        return np.flatnonzero(has)

    def _sequences(self, name: str, values: list[Any], rows: np.ndarray, depth: int) -> None:
        self._add(f"len({name})", rows, lengths := np.array(list(map(len, values))))
        longest = values[int(lengths.argmax())]
        most = len(longest)
        if most > _SHORT:
            if all(isinstance(item, numbers.Real | np.bool_) for item in longest):
                return self._converted("np.array({}, float)", name, values, rows, depth)
            if isinstance(longest[0], str | list | tuple | dict):
                self._converted("pd.DataFrame(list({}))", name, values, rows, depth)
                most = _SHORT
        for place in [*range(most), *[-1] * bool(lengths.min() < most)]:
            has = np.flatnonzero(lengths > max(place, 0))
            inner = [value[place] for value in values if len(value) > max(place, 0)]
            self._read(f"{name}[{place}]", inner, rows[has], depth)
        if any(isinstance(item, str | int) and not isinstance(item, bool) for item in longest):
            sets = [{item for item in one if isinstance(item, str | int)} for one in values]
            for item in self._commonest((item for one in sets for item in one), 256):
                self._present(f"{literal(item)} in {name}", rows, [item in one for one in sets])

    def _objects(self, name: str, values: list[Any], rows: np.ndarray, depth: int) -> None:
        first = values[0]
        has_predictions = self._predictions(name, values, rows, depth)
        if isinstance(first, types.FunctionType):
            if first.__closure__:
                template = "[cell.cell_contents for cell in {}.__closure__]"
                self._converted(template, name, values, rows, depth)
            return self._converted("{}.__defaults__", name, values, rows, depth)
        if isinstance(first, types.MethodType):
            return self._converted("{}.__self__", name, values, rows, depth)
        if not hasattr(first, "__dict__"):
            if not has_predictions and first.__getstate__() is None:
                raise TypeError
            return self._converted("{}.__getstate__()", name, values, rows, depth)
        if any(getattr(kind, "__slots__", ()) for kind in type(first).__mro__):
            self._converted("object.__getstate__({})[1]", name, values, rows, depth)
        self._attributes(name, values, rows, depth)

    def _attributes(self, name: str, values: list[Any], rows: np.ndarray, depth: int) -> None:
        for key in dict.fromkeys(key for value in values for key in vars(value)):
            has = self._present(f"{key!r} in vars({name})", rows, [key in vars(v) for v in values])
            is_plain = key.isidentifier() and not keyword.iskeyword(key)
            inner = f"{name}.{key}" if is_plain else f"vars({name})[{key!r}]"
            self._read(inner, [vars(values[place])[key] for place in has], rows[has], depth)

    def _predictions(self, name: str, values: list[Any], rows: np.ndarray, depth: int) -> bool:
        """A model's answers at a few fixed points, if there is a way to ask it."""
        if depth > 3:  # An ensemble has answered for its members.
            return False
        first, width = values[0], self.names["points"](None).shape[1]
        widths = [first.n_features_in_] if hasattr(first, "n_features_in_") else [width - 1, width]
        calls = [f".{method}" for method in _PREDICTIONS if hasattr(first, method)]
        for call in calls + [""] * (callable(first) and depth == 1):
            for count in filter(None, widths):
                with contextlib.suppress(Exception):
                    self._converted(f"{{}}{call}(points({int(count)}))", name, values, rows, depth)
                    return True
        return False


def _is_encoded(texts: list[str]) -> bool:
    """Whether many hold a long token that no other does, as base64, hex and packed numbers do."""
    tokens = [set(_TOKEN.findall(_READABLE.sub(" ", text[:10_000]))) for text in texts[:200]]
    counts = collections.Counter(token for some in tokens for token in some)
    return sum(any(counts[token] == 1 for token in some) for some in tokens) > 4 + len(tokens) / 4


def _grouped(keys: list[Any]) -> dict[Any, np.ndarray]:
    """The places of each distinct key."""
    if len(distinct := dict.fromkeys(keys)) == 1:
        return {keys[0]: np.arange(len(keys))}
    number = {key: index for index, key in enumerate(distinct)}
    codes = np.array([number[key] for key in keys])
    return {key: np.flatnonzero(codes == index) for key, index in number.items()}
