"""What every mechanism provides."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from dpaudit.core.events import Adjacency, Event
from dpaudit.core.mixtures import Mixture
from dpaudit.core.settings import Settings
from dpaudit.core.training import Block, Clipping, Release, TaskInfo, ThreatModel

HIDDEN_STATE = (
    "The hidden-state bound, where it appears, was derived for dpaudit and has not been peer "
    "reviewed. It covers the final model only."
)


class Mechanism(Settings):
    """A recipe's [mechanism] section, which is also the algorithm."""

    noise_key: ClassVar[str] = "noise_multiplier"
    """The setting that `epsilon` calibrates, and to which the noise is proportional."""
    alternatives: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Further pairs of settings of which a recipe may give only one."""
    threat_models: ClassVar[tuple[ThreatModel, ...]] = ("final-model",)
    """The observers whose view it can release."""
    allows_groups: ClassVar[bool] = True
    """Whether its bound still holds for one canary when there are others beside it."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Settings of other sections that change their default with it, as dotted keys."""
    starter: ClassVar[dict[str, Any]] = {}
    """Settings of other sections that make a good first recipe, as dotted keys."""

    name: str
    steps: int = Field(250, ge=1, le=10**8, description="training steps")
    clip: float = Field(0.5, gt=0, description="the bound on one record's contribution")
    adjacency: Adjacency = Field("add-remove", description="add-remove (zero-out) | replace-one")
    epsilon: float | None = Field(None, gt=0, description="calibrates the noise, in its place")

    @classmethod
    def exclusive_pairs(cls) -> tuple[tuple[str, str], ...]:
        """The pairs of settings of which a recipe may give only one."""
        return ((cls.noise_key, "epsilon"), *cls.alternatives)

    @model_validator(mode="after")
    def _one_of_each_pair(self) -> Self:
        for pair in self.exclusive_pairs():
            if self.model_fields_set.issuperset(pair):
                raise ValueError(f"{pair[1]}: give either this or {pair[0]}, not both.")
        return self

    def stated(self) -> dict[str, Any]:
        """The settings in force, as a recipe would give them."""
        values = self.model_dump(exclude_none=True)
        for default, alternative in self.exclusive_pairs():
            if alternative in values:
                del values[default]
        return values

    @property
    def noise(self) -> float:
        """The value of the setting that `noise_key` names."""
        return getattr(self, self.noise_key)

    @property
    def rests_on_the_losses(self) -> bool:
        """Whether a bound may assume that every record but one has the task's own loss."""
        return False

    def clipping_for(self, tensors: tuple[int, ...]) -> Clipping:
        """How it bounds a record's gradient, in a model whose tensors have these sizes."""
        return Clipping(self.clip)

    def with_noise(self, noise: float) -> Self:
        """A copy with this much noise, and no epsilon to calibrate to."""
        return self.model_copy(update={self.noise_key: noise, "epsilon": None})

    def stopped_after(self, steps: int) -> Self:
        """The mechanism whose event covers this one's first `steps` steps."""
        return self.model_copy(update={"steps": steps})

    @abstractmethod
    def event(self, task: TaskInfo) -> Event:
        """The privacy event of the audited record. Raises if the settings do not fit the task."""

    def own_epsilon(self, task: TaskInfo, delta: float) -> float | None:
        """What the user's own accountant says, if it has one. That is a claim, never a bound."""
        return None

    def busiest_event(self, task: TaskInfo) -> Event | None:
        """The most-used record's event, if records differ in their use."""
        return None

    def on_linear_loss(self, task: TaskInfo) -> Mixture | None:
        """The final model's pair of laws on linear losses, if it leaks less than the accountant's.

        It is a heuristic: other losses can leak more.
        """
        return None

    @abstractmethod
    def train(self, block: Block) -> Iterator[Release]:
        """Train the block's runs, and release them at each of its stops."""

    def summed(self, task: TaskInfo) -> float:
        """About how many contributions one step adds up."""
        return task.records

    def batch_rows(self, task: TaskInfo) -> int:
        """About how many distinct records one step evaluates."""
        return 2 if task.identical else task.records

    @property
    def short_name(self) -> str:
        """Its name without any path, for a folder or a sentence."""
        return self.name

    def footprint(self, task: TaskInfo, width: int) -> int:
        """About how many numbers one run holds at once, which sets the block size.

        `width` is how many one record's forward pass makes.
        """
        return 3 * task.dimension + 2 * width * self.batch_rows(task)

    @abstractmethod
    def assumptions(self, task: TaskInfo) -> list[str]:
        """Sentences for the report, on what ran and how it is accounted."""
