"""The commented recipe that `dpaudit init` prints, made from the settings' own descriptions."""

import json
from typing import Any

from dpaudit.adversaries import ADVERSARIES
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.settings import Settings
from dpaudit.mechanisms import MECHANISMS
from dpaudit.recipes import loading

_ENDING = """
# [claim]                        # what to test; by default, the mechanism's own accountant
# {noise:<30} # a whole curve; or one point, as in epsilon = 4.0

# [sweep]                        # a grid of audits, drawn as one gap report
# "mechanism.steps" = [50, 100, 200]
"""


def starter(name: str) -> str:
    """The commented recipe for a mechanism, an adversary or "default"."""
    settings: dict[str, Any] = {}
    if name in MECHANISMS:
        settings = {"mechanism.name": name, **MECHANISMS[name].starter}
    elif name in ADVERSARIES:
        settings = {"adversary.name": name, **ADVERSARIES[name].starter}
    elif name != "default":
        known = ["default", *MECHANISMS, *ADVERSARIES]
        raise AuditError(f"There is no recipe called {name!r}. {suggestion(name, known)}")
    (recipe,) = loading.load(settings).recipes
    values = recipe.as_dict()
    lines = ["# Run with: dpaudit run THIS_FILE. A commented key is optional.", ""]
    lines += _section(recipe.general, values, "")
    lines.append(f"{'# repeats =':<32} # run each point with so many seeds, and draw their spread")
    for section, names in (("task", ""), ("mechanism", MECHANISMS), ("adversary", ADVERSARIES)):
        own = {"mechanism": ["file.py:Class"], "adversary": ["file.py:factory"]}.get(section, [])
        choices = " | ".join([*names, *own])
        lines += ["", f"[{section}]", *_section(getattr(recipe, section), values[section], choices)]
    noise = f"{recipe.mechanism.noise_key} = {recipe.mechanism.noise}"
    return "\n".join(lines) + "\n" + _ENDING.format(noise=noise)


def _section(settings: Settings, values: dict[str, Any], names: str) -> list[str]:
    fields = type(settings).model_fields
    lines = []
    for key in sorted(fields, key=lambda key: (key != "name", key not in values)):
        line = f"{key} = {json.dumps(values[key])}" if key in values else f"# {key} ="
        lines.append(f"{line:<32} # {fields[key].description or names}")
    return lines
