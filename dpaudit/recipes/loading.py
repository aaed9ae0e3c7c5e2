"""From a recipe file and `--set` overrides to the validated recipe of each point of a sweep."""

import copy
import itertools
import json
import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field

from dpaudit.core import plugins, wrong_files
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.settings import Settings, flatten, parse
from dpaudit.mechanisms.factorisations import STRATEGIES
from dpaudit.readers import files
from dpaudit.recipes import own_mechanism
from dpaudit.recipes.recipe import Recipe, assign, mechanism_kind
from dpaudit.results.provenance import PATH_KEYS
from dpaudit.results.schema import REPEAT
from dpaudit.tasks.data import BUILT_IN
from dpaudit.tasks.settings import SYNTHETIC

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | None

_NAMES = (*BUILT_IN, *SYNTHETIC, *STRATEGIES)
_MOST_POINTS = 1000
_MOST_BYTES = 1 << 20
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_CASE = re.compile(rf"cases\.({_QUOTED}|[^.]+)(?:\.|$)")
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){32}""")


class _Repeats(Settings):
    repeats: int = Field(ge=1, le=_MOST_POINTS)


@dataclass(frozen=True)
class Grid:
    """A recipe with its cases and sweep: one audit for each point."""

    values: dict[str, Any]
    """The settings as given, without the cases and the sweep."""
    cases: dict[str, dict[str, Any]]
    """Named sets of dotted overrides, for comparisons that are not a grid."""
    sweep: dict[str, list[Any]]
    repeats: int = 1
    """How often each point is run, with seeds that count up from its own."""

    @property
    def is_sweep(self) -> bool:
        return bool(self.cases or self.sweep or self.repeats > 1)

    @cached_property
    def swept(self) -> list[dict[str, Any]]:
        """Each point's case and values of the swept keys. Without a sweep there is one point."""
        axes = ({"case": list(self.cases)} if self.cases else {}) | self.sweep
        axes |= {REPEAT: list(range(1, self.repeats + 1))} if self.repeats > 1 else {}
        if math.prod(map(len, axes.values())) > _MOST_POINTS:
            raise AuditError(f"sweep: the grid has more than {_MOST_POINTS} points.")
        return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]

    @cached_property
    def recipes(self) -> list[Recipe]:
        return [Recipe.of(self.values_at(point)) for point in self.swept]

    def values_at(self, point: Mapping[str, Any]) -> dict[str, Any]:
        values = overridden(self.values, self.cases[point["case"]] if self.cases else {})
        values = overridden(values, {key: point[key] for key in self.sweep})
        if REPEAT in point and type(seed := values.get("seed", 0)) is int:
            values["seed"] = seed + point[REPEAT] - 1
        return values

    def as_dict(self) -> dict[str, Any]:
        tables = {
            "cases": self.cases,
            "sweep": self.sweep,
            "repeats": self.repeats * (self.repeats > 1),
        }
        return self.values | {name: table for name, table in tables.items() if table}


def load(
    source: RecipeSource, settings: Mapping[str, Any] | None = None, mechanism: Any = None
) -> Grid:
    """Read and validate a recipe. `settings` are dotted keys that override those of `source`.

    A `mechanism` from Python, with its own settings, comes between the two.
    """
    folder = Path()
    if source is None or isinstance(source, Mapping):
        given = dict(flatten(source or {}))
    else:
        path = Path(source)
        if remedy := wrong_files.advice(path, "script", "weights", "table"):
            raise AuditError(f"{path} is no recipe. {remedy}")
        if path.is_file() and path.stat().st_size < 100 and not path.read_bytes().strip():
            raise AuditError(
                f"The recipe {path} is empty. `dpaudit init` prints one to start from."
            )
        given, folder = read(path), path.parent
    values: dict[str, Any] = {}
    cases: dict[str, dict[str, Any]] = {}
    sweep: dict[str, list[Any]] = {}
    own, overrides = own_mechanism.settings_of(mechanism), dict(flatten(settings or {}))
    if own:
        given["mechanism.name"] = own["mechanism.name"]
    for layer, base in ((given, folder), (own, Path()), (overrides, Path())):
        plain = {}
        for key, value in layer.items():
            if key.startswith("sweep."):
                key = key.removeprefix("sweep.")
                if not isinstance(value, list) or not value:
                    raise AuditError(f"sweep.{key}: should be a list of one or more values.")
                sweep[key] = [_located(key, item, base) for item in value]
            elif key == "case" and layer is not given:
                if str(value) not in cases:
                    raise AuditError(
                        f"case: there is no {value!r}. {suggestion(str(value), cases)}"
                    )
                values, cases = overridden(values, cases[str(value)]), {}
            elif (case := _CASE.match(key)) and (key != case[0] or value == {}):
                name = json.loads(case[1]) if re.fullmatch(_QUOTED, case[1]) else case[1]
                overrides_of_case = cases.setdefault(name, {})
                if key := key.removeprefix(case[0]):
                    overrides_of_case[key] = _located(key, value, base)
            else:
                plain[key] = _located(key, value, base)
                if layer is not given and f"sweep.{key}" not in layer:
                    sweep.pop(key, None)  # An override of a swept key picks one value.
        values = overridden(values, plain)
    repeats = parse(_Repeats, {"repeats": values.pop("repeats", 1)}).repeats
    if any("repeats" in table for table in (sweep, *cases.values())):
        raise AuditError("repeats: it is one number for the whole recipe, outside any table.")
    if repeats > 1 and "seed" in sweep:
        raise AuditError("repeats: give either this or a sweep of seed, not both.")
    grid = Grid(values, cases, sweep, repeats)
    if len({recipe.general.false_alarm for recipe in grid.recipes}) > 1:
        raise AuditError("false_alarm: a sweep has one verdict, and so one level.")
    return grid


def parse_override(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. The value is read as TOML, or else as plain text."""
    if not (found := re.fullmatch(rf'\s*((?:{_QUOTED}|[^="])+?)\s*=(.*)', text, re.DOTALL)):
        raise AuditError(f"--set {text}: expected KEY=VALUE, such as mechanism.steps=100.")
    key, raw = found[1], found[2].strip()
    if raw.count("[") + raw.count("{") > 100 or _DEEP_KEY.search(text):
        raise AuditError(f"--set {key[:40]}: it is nested too deeply.")
    if key == "case" and not raw.startswith(('"', "'")):
        return key, raw
    name = case[0] if (case := _CASE.match(key)) else ""
    return name + key.removeprefix(name).replace('"', ""), _value(raw)


def _value(raw: str) -> Any:
    try:
        return tomllib.loads(f"value = {raw}")["value"]
    except tomllib.TOMLDecodeError:
        pass
    if raw.startswith("[") and raw.endswith("]"):  # The shell has eaten the strings' quotes.
        return [_value(item.strip()) for item in raw[1:-1].split(",")]
    try:
        return float(raw)
    except ValueError:
        return raw


def overridden(values: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `values` with the dotted `settings`, each displacing its earlier alternative."""
    result = copy.deepcopy(dict(values))
    for dotted, value in sorted(settings.items(), key=lambda item: item[0] != "mechanism.name"):
        section, dot, key = dotted.partition(".")
        if not dot:
            result[section] = value
            continue
        table = result.setdefault(section, {})
        if not isinstance(table, dict):
            raise AuditError(f"{section}: should be a table or a value, not both.")
        pairs: tuple[tuple[str, str], ...] = ()
        if section in ("mechanism", "claim") and isinstance(result.get("mechanism", {}), dict):
            pairs = mechanism_kind(result.get("mechanism", {}).get("name")).exclusive_pairs()
        # Two alternatives given side by side both stay, for validation to reject.
        pairs = tuple(p for p in pairs if not all(f"{section}.{k}" in settings for k in p))
        assign(table, key, value, pairs)
    return result


def read(path: Path) -> dict[str, Any]:
    """A TOML file's values, by dotted keys."""
    with files.opened(path) as file:
        files.require_at_most(path, len(raw := file.read(_MOST_BYTES + 1)), _MOST_BYTES, "bytes")
        if _DEEP_KEY.search(text := files.decoded(raw, path)):
            raise AuditError(f"{path} is nested too deeply.")
        try:
            return dict(flatten(tomllib.loads(text)))
        except tomllib.TOMLDecodeError as error:
            raise AuditError(f"{path} is not valid TOML: {error}.") from None


def _located(key: str, value: Any, folder: Path) -> Any:
    """A path from where we run: of the file beside the recipe if it is there, else as given."""
    if key not in PATH_KEYS or type(value) is not str or value in _NAMES:
        return value
    file, suffix = value, ""
    if plugins.is_plugin(value):
        file, _, name = value.rpartition(":")
        suffix = f":{name}"
    elif key.endswith((".model", ".name", ".loss")):
        return value
    for path in (folder / os.path.expanduser(file), Path(file)):
        if os.path.exists(path):
            short = os.path.normpath(path)  # Through a link, ".." can lead elsewhere.
            is_same = os.path.exists(short) and path.samefile(short)
            short = os.path.join(os.curdir, short) if short in _NAMES else short
            return f"{short if is_same else path}{suffix}"
    return value
