"""For a file that was given to the wrong command, the command that takes it."""

from pathlib import Path
from typing import Literal

FileKind = Literal["recipe", "script", "weights", "table"]
_SUFFIXES: dict[FileKind, tuple[str, ...]] = {
    "recipe": (".toml",),
    "script": (".py",),
    "weights": (".pt", ".pth", ".ckpt", ".safetensors", ".keras", ".h5"),
    "table": (".csv", ".tsv", ".parquet", ".xlsx", ".npy", ".npz"),
}
ADVICE: dict[FileKind, str] = {
    "recipe": "For a recipe, use `dpaudit run`.",
    "script": "For a training script, use `dpaudit check`.",
    "weights": "For weights, use `dpaudit checkpoint MANIFEST WEIGHTS` if dpaudit.plant was "
    "called before training, and otherwise `dpaudit membership`.",
    "table": "For an attack's scores, use `dpaudit estimate`. For records, name the code too: "
    "`dpaudit check FILE.py:FUNCTION --data FILE`.",
}


def advice(path: Path, *wrong: FileKind) -> str | None:
    """What to run instead, if the file is named like one of the `wrong` kinds."""
    return next((ADVICE[kind] for kind in wrong if path.suffix.lower() in _SUFFIXES[kind]), None)
