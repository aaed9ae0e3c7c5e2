"""The public interface as data, and what in one description breaks an earlier one.

Each release adds its own snapshot, which is never regenerated:

    python tests/interface.py > tests/stored/interface/release-N.json

A description has four sections, each of which maps an owner to a list of words. In `names` the
words are bare names. In `calls`, `commands` and `recipes` they are written as in a Python
signature: `name` is required and `name=default` is not. In calls and commands, order matters up to
the first word that starts with `*`. A command's `name...` may be repeated.
"""

import dataclasses
import functools
import inspect
import json
import re
import tomllib
import typing

import pydantic
import typer

import dpaudit
from dpaudit.accountants import ACCOUNTANTS
from dpaudit.adversaries import ADVERSARIES
from dpaudit.cli.commands import app
from dpaudit.core.training import Release
from dpaudit.mechanisms import MECHANISMS

_WIDTH = 100


def describe():
    """The interface of the dpaudit that is imported."""
    public = {name: getattr(dpaudit, name) for name in dpaudit.__all__}
    names = {
        "dpaudit": sorted(public),
        "MECHANISMS": list(MECHANISMS),
        "ADVERSARIES": list(ADVERSARIES),
        **{f"ACCOUNTANTS[{event.__name__}]": list(each) for event, each in ACCOUNTANTS.items()},
    }
    calls = {name: _signature(f) for name, f in public.items() if inspect.isfunction(f)}
    for name in ("assert_private", "assert_mechanism"):
        calls[f"testing.{name}"] = _signature(getattr(dpaudit.testing, name))
    names["extend"] = dpaudit.extend.__all__
    for name in ("update", "privacy_event", "accountant", "gaussian_steps"):
        calls[f"extend.Mechanism.{name}"] = _signature(getattr(dpaudit.extend.Mechanism, name))
    for name, method in inspect.getmembers(dpaudit.extend.Step, inspect.isfunction):
        if not name.startswith("_"):
            calls[f"extend.Step.{name}"] = _signature(method)
    for owner, kind in _result_types().items():
        names |= _result_fields(owner, kind)
        for name in ("to_json", "plot", "to_frame"):
            if hasattr(kind, name):
                calls[f"{owner}.{name}"] = _signature(getattr(kind, name))
    for kind in (dpaudit.Setup, dpaudit.Strategy, dpaudit.Canary, Release):
        members = {n: m for n, m in inspect.getmembers(kind) if not n.startswith("_")}
        names[kind.__name__] = sorted({*members, *(f.name for f in dataclasses.fields(kind))})
        calls[kind.__name__] = _signature(kind)
        for name, member in members.items():
            if inspect.isfunction(member) or inspect.ismethod(member):
                calls[f"{kind.__name__}.{name}"] = _signature(member)
    return {"names": names, "calls": calls, "commands": _commands(), "recipes": _recipes()}


def _signature(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    words = [str(p) for p in bare]
    kinds = [p.kind for p in bare]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        words.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    if positional_only := kinds.count(inspect.Parameter.POSITIONAL_ONLY):
        words.insert(positional_only, "/")
    return words


def _result_types():
    """Named by the function that returns them where their own names are not public."""
    found = {"Result": dpaudit.Result, "Sweep": dpaudit.Sweep}
    for name in ("account", "plan", "test_accountant"):
        for kind in _records_in(typing.get_type_hints(getattr(dpaudit, name))["return"]):
            found[f"{name}(sweep)" if "points" in _fields(kind) else f"{name}()"] = kind
    return found


def _records_in(hint):
    if parts := typing.get_args(hint):
        return [kind for part in parts for kind in _records_in(part)]
    return [hint] if inspect.isclass(hint) and _fields(hint) else []


def _fields(kind):
    """The type of each field of a record. Other classes have none."""
    if issubclass(kind, pydantic.BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    return typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}


def _result_fields(owner, kind):
    """The attributes of a result, and those of the records within it."""
    computed = inspect.getmembers(
        kind, lambda member: isinstance(member, property | functools.cached_property)
    )
    own = [n for n, _ in computed if not n.startswith("_") and not hasattr(pydantic.BaseModel, n)]
    found = {owner: [*_fields(kind), *own]}
    for name, hint in _fields(kind).items():
        if name != "points":  # Each point is a single result, which has its own entry.
            for inner in _records_in(hint):
                found |= _result_fields(f"{owner}.{name}", inner)
    return found


def _commands():
    root = typer.main.get_command(app)
    found = {"dpaudit": _command(root)}
    found["dpaudit"] += [f"{flag}=False" for flag in root.context_settings["help_option_names"]]
    return found | {f"dpaudit {name}": _command(each) for name, each in root.commands.items()}


def _command(command):
    words = {"argument": [], "option": []}
    for parameter in command.params:
        many = "..." if parameter.multiple or parameter.nargs == -1 else ""
        default = "" if parameter.required else f"={parameter.default!r}"
        words[parameter.param_type_name] += [
            *(f"{name}{many}{default}" for name in parameter.opts),
            *(f"{name}={not parameter.default}" for name in parameter.secondary_opts),
        ]
    return [*words["argument"], "*", *words["option"]]


def _recipes():
    text = dpaudit.init()
    values, tables, table = tomllib.loads(text), {"": []}, ""
    for heading, key in re.findall(r"^(?:# )?(?:\[(\w+)\]|(\w+) =)", text, re.MULTILINE):
        table = heading or table
        tables.setdefault(table, []).extend([key] if key else [])
    found = {
        "top level": [
            *(f"{key}={values.get(key)!r}" for key in tables[""]),
            *(f"{name}.name={values[name]['name']!r}" for name in ("mechanism", "adversary")),
        ],
        "task": [f"{key}={values['task'].get(key)!r}" for key in tables["task"]],
    }
    for section, registry in (("mechanism", MECHANISMS), ("adversary", ADVERSARIES)):
        for name, kind in registry.items():
            found[f"{section} {name}"] = [
                key if f.is_required() else f"{key}={f.get_default(call_default_factory=True)!r}"
                for key, f in kind.model_fields.items()
            ] + [f"{key}={value!r}" for key, value in kind.defaults.items()]
    return found


def breaks(old, new):
    """Each way in which something written for the description `old` could fail under `new`."""
    found = []
    for section, owners in old.items():
        for owner, words in owners.items():
            if (now := new[section].get(owner)) is None:
                problems = ["it is gone"]
            elif section == "names":
                problems = [f"{name} is gone" for name in words if name not in now]
            else:
                problems = list(_default_breaks(words, now))
                if section != "recipes":
                    problems += _order_breaks(words, now)
            found += [f"{owner}: {problem}" for problem in problems]
    return found


def _name(word):
    return word.partition("=")[0].removesuffix("...")


def _default_breaks(old, new):
    was, now = ({_name(w): w for w in words if w not in ("*", "/")} for words in (old, new))
    for name, word in was.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        head, _, default = word.partition("=")
        new_head, _, new_default = now[name].partition("=")
        repeats_no_more = head.endswith("...") and not new_head.endswith("...")
        if repeats_no_more or default not in ("", new_default):
            yield f"{word} became {now[name]}"
    for name, word in now.items():
        if name not in was and "=" not in word and not word.startswith("*"):
            yield f"{name} is new and required"


def _order_breaks(old, new):
    was, now = _positional(old), _positional(new)
    if now[: len(was)] != was:
        yield f"the positional order {was} became {now}"
    unnamed_before, unnamed = (w[: w.index("/")] if "/" in w else [] for w in (old, new))
    if len(unnamed) > len(unnamed_before):
        yield f"{_name(unnamed[-1])} can no longer be passed by name"


def _positional(words):
    names = []
    for word in words:
        if word == "*" or word.startswith("**"):
            break
        names += [_name(word)] * (word != "/")
        if word.startswith("*"):
            break
    return names


def dumps(description):
    """As JSON, with each list of words filled into as few lines as it needs."""
    sections = []
    for section, owners in description.items():
        entries = []
        for owner, words in owners.items():
            lines = [f"    {json.dumps(owner)}: ["]
            for word in map(json.dumps, words):
                if len(lines[-1]) + len(word) + 2 > _WIDTH:
                    lines.append(" " * 6)
                lines[-1] += f"{word}, "
            entries.append("\n".join(map(str.rstrip, lines)).removesuffix(",") + "]")
        sections.append(f"  {json.dumps(section)}: {{\n" + ",\n".join(entries) + "\n  }")
    return "{\n" + ",\n".join(sections) + "\n}"


if __name__ == "__main__":
    print(dumps(describe()))
