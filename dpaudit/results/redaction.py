"""Keeping secrets, and the layout of the user's machine, out of what is stored."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

HIDDEN = "HIDDEN"
_SECRET_NAME = re.compile(
    r"passw|secret|credential|cookie|bearer|authorization|"
    r"(token|key|auth|pass|passphrase|pwd?|pat|pin|dsn|salt|signature|session)$|^-[kptu]$",
    re.IGNORECASE,
)
_SEED_NAME = re.compile(r"seed$", re.IGNORECASE)  # Whoever knows it can subtract the noise.
_NAME = re.compile(r"[-+]{0,2}[A-Za-z][\w.-]{0,40}")
_URL = re.compile(r"([a-z][\w+.-]*://)(?:.*@)?([\w.:\[\]-]*)(.*)", re.IGNORECASE | re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d{1,9}\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_PIECE = re.compile(r"([A-Z]?[a-z]{0,14}|[A-Z]{0,8}|([A-Z][a-z]{2,12}){2,3})\d{0,4}[a-zA-Z]?")
_PLACEHOLDER = re.compile(r"\{\w+\}")
_TOKEN_PREFIX = re.compile(r"(hf|gh[pousr]|github_pat|sk|pk|xox[a-z]|glpat|pypi|npm)[-_]")


def words(command: Sequence[str]) -> list[str]:
    """Another program's command line, with every word that could be a secret hidden.

    A secret cannot be recognised for sure, so a value is kept only if it is recognised as harmless:
    a number, a file, or plain words, under a name that does not suggest a secret.
    """
    kept, is_secret = [], False
    for word in command:
        name, equals, value = word.partition("=")
        is_flag = word.startswith("-") and _NAME.fullmatch(name) and _is_plain(name.lstrip("-"))
        if is_flag and not word.startswith("--") and len(name) > 2 and not is_secret:
            is_flag = not _SECRET_NAME.search(word[:2])  # As in -pPASSWORD.
        if is_secret and not word.startswith("--"):
            kept.append(word if _PLACEHOLDER.fullmatch(word) else HIDDEN)
        elif equals and _NAME.fullmatch(name) and _is_plain(name.lstrip("-+")):
            hides = _names_a_secret(name) and not _PLACEHOLDER.fullmatch(value)
            kept.append(f"{name}={HIDDEN if hides else _value(value)}")
        elif word.startswith("-") and not _NUMBER.fullmatch(word):
            kept.append(word if is_flag or word in ("-", "--") else HIDDEN)
        else:
            kept.append(_value(word))
        is_secret = not equals and word.startswith("-") and _names_a_secret(word)
    return kept


def line(text: str, split: Sequence[str]) -> str:
    """The command line `text`, whose words are `split`: as it was typed, if it has no secret."""
    return text if (kept := words(split)) == list(split) else shlex.join(kept)


def _names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SEED_NAME.search(name))


def _value(text: str) -> str:
    if url := _URL.fullmatch(text):
        scheme, host, rest = url.groups()
        place, mark, _ = re.split(r"([?#;])", rest + "?", maxsplit=1)
        path = "/".join(part if _is_plain(part) else HIDDEN for part in place.split("/"))
        return f"{scheme}{host}{path}{f'{mark}{HIDDEN}' * (place != rest)}"
    in_environment = any(v == text for k, v in os.environ.items() if _SECRET_NAME.search(k))
    is_harmless = _NUMBER.fullmatch(text) or os.path.exists(text) or _is_plain(text)
    return text if is_harmless and not in_environment else HIDDEN


def _is_plain(text: str) -> bool:
    """Whether it reads as words, such as `distilbert/distilgpt2`, `cuda:0` or `{weights}`."""
    pieces = re.split(r"[-_./\\,{}\[\]~]|:(?=\d{1,5}$)", text)
    return not _TOKEN_PREFIX.match(text) and all(map(_PIECE.fullmatch, pieces))


def settings(values: Any, name: str = "") -> Any:
    """A recipe's values, with the home folder as `~` and a user's own secret settings hidden."""
    if isinstance(values, Mapping):
        return {key: settings(value, key) for key, value in values.items()}
    if isinstance(values, list):
        return [settings(value, name) for value in values]
    if not isinstance(values, str):
        return values
    if _SECRET_NAME.search(name):
        return HIDDEN
    return _value(values) if _URL.fullmatch(values) else path(values)


def path(name: str) -> str:
    """A file's name, with the home folder as `~`."""
    home = f"{Path.home()}{os.sep}"
    return f"~{os.sep}{name.removeprefix(home)}" if name.startswith(home) else name
