"""Code that cannot be watched, which is refused before anything runs."""

import re
from pathlib import Path

from dpaudit.core.errors import AuditError

ADAPTER = """Check it as a black box instead. Write an adapter, in any language, that

  1. reads the NPZ files {parameters} and {records}, which have the same names in them;
  2. runs your training, with records[name][i] as record i's gradient for parameters[name];
  3. writes the trained parameters to the NPZ file {weights}.

  dpaudit check --records 1000 --noise-multiplier S --sample-rate Q --steps T \\
      --command 'PROGRAM {parameters} {records} {weights}'"""
TENSORFLOW = f"Training in TensorFlow cannot be watched. {ADAPTER}"
_IMPORT = r"(?m)^\s*(?:import|from)\s+(?:{})"


def require_watchable(path: Path) -> None:
    if not path.is_file():
        return
    if path.suffix == ".ipynb":
        raise AuditError(
            f"{path.name} is a notebook. Check what `jupyter nbconvert --to script` gives."
        )
    with path.open("rb") as file:
        text = file.read(1 << 22).decode("latin-1")
    if path.suffix.lower() != ".py" and not re.match(r"#!.*python", text):
        raise AuditError(f"{path.name} is no Python script, and only those are watched. {ADAPTER}")
    trains = re.search(r"GradientTape|tensorflow_privacy|\.(fit|minimize|apply_gradients)\(", text)
    uses = [
        re.search(_IMPORT.format(names), text) for names in ("tensorflow|tf_keras", "torch|jax")
    ]
    if trains and uses[0] and not uses[1]:  # It may only load its data with TensorFlow.
        raise AuditError(TENSORFLOW)
