"""An outcome with the scores behind it, and the files in which they are kept."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydantic
import tomli_w

from dpaudit.core.curves import TradeoffCurve
from dpaudit.core.errors import AuditError
from dpaudit.estimators.ranks import Ranking
from dpaudit.game import folder as folders
from dpaudit.game.result import Collection, Outcome, Search


@dataclass(frozen=True)
class Evidence:
    outcome: Outcome
    scores: np.ndarray
    """[models], or [models, canaries] if there are several in each."""
    member: np.ndarray
    claim: TradeoffCurve | None

    @classmethod
    def of(
        cls, outcome: Outcome, scores: np.ndarray, member: np.ndarray, claim: TradeoffCurve | None
    ) -> "Evidence":
        """From `scores` and `member` [models, canaries]."""
        columns = slice(None) if scores.shape[1] > 1 else 0
        return cls(outcome, scores[:, columns].copy(), member[:, columns], claim)

    @property
    def ranking(self) -> Ranking:
        return Ranking.of(self.scores[self.member], self.scores[~self.member])

    def save(self, folder: Path) -> None:
        """`result.json` goes last, because its presence marks the audit as finished."""
        columns = {"score": self.scores.ravel(), "member": self.member.ravel().astype(np.int8)}
        if self.scores.ndim == 2:
            columns["run"] = np.arange(self.scores.size) // self.scores.shape[1]
        folders.write(folder / "scores.csv", _csv(columns))
        if self.claim is not None:
            folders.write(
                folder / "claim.csv", _csv({"fpr": self.claim.fpr, "tpr": self.claim.tpr})
            )
        folders.write(folder / "result.json", self.outcome.to_json() + "\n")


def save_recipe(folder: Path, values: dict[str, object], versions: dict[str, str]) -> None:
    made_with = ", ".join(f"{name} {version}" for name, version in versions.items())
    folders.write(folder / "recipe.toml", f"# {made_with}\n\n{tomli_w.dumps(values)}")


def point_folder(folder: Path, index: int) -> Path:
    return folder / "points" / f"{index:03d}"


def load_search(folder: Path) -> Search | None:
    """The test of an accountant, if that is what the folder holds."""
    path = folder / "result.json"
    stored = folders.read_json(path) if path.is_file() else {}
    return Search.model_validate(stored) if "accountant" in stored else None


def load(folder: Path) -> tuple[Outcome | Collection, list[Evidence]]:
    """A stored audit or sweep, with the evidence of each of its points."""
    path = folder / "result.json"
    if not path.is_file():
        if (folder / folders.MANIFEST).is_file():
            raise AuditError(
                f"{folder} holds an unfinished audit. Run its command again to resume."
            )
        raise AuditError(f"{folder} holds no audit: there is no result.json in it.")
    stored = folders.read_json(path)
    if "accountant" in stored:
        raise AuditError(f"{folder} holds the test of an accountant. Report it alone, in place.")
    try:
        if "points" not in stored:
            outcome = Outcome.model_validate(stored)
            return outcome, [_evidence(outcome, folder)]
        collection = Collection.model_validate(stored)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise AuditError(f"{path} is damaged ({place}: {first['msg']}).") from None
    points = enumerate(collection.points)
    return collection, [_evidence(point, point_folder(folder, i)) for i, point in points]


def _evidence(outcome: Outcome, folder: Path) -> Evidence:
    scores, member = _columns(folder / "scores.csv")
    if ((member == 1).sum(), (member != 1).sum()) != (outcome.members, outcome.non_members):
        raise AuditError(f"{folder / 'scores.csv'} does not hold the scores of its result.json.")
    claim = TradeoffCurve(*_columns(folder / "claim.csv")) if outcome.claim else None
    shape = (-1, outcome.canaries) if outcome.canaries > 1 else (-1,)
    return Evidence(outcome, scores.reshape(shape), member.reshape(shape) == 1, claim)


def _csv(columns: dict[str, np.ndarray]) -> str:
    text = io.StringIO()
    text.write(",".join(columns) + "\n")
    for start in range(0, max(map(len, columns.values())), 100_000):
        cells = (map(repr, column[start : start + 100_000].tolist()) for column in columns.values())
        text.write("\n".join(map(",".join, zip(*cells, strict=True))) + "\n")
    return text.getvalue()


def _columns(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        first, second = np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2, usecols=(0, 1)).T
    except (OSError, ValueError) as error:
        raise AuditError(f"{path} is missing or damaged ({error}).") from None
    return first, second
