"""One audit's settings, validated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from dpaudit.adversaries import ADVERSARIES, Adversary, Custom
from dpaudit.core import plugins
from dpaudit.core.errors import AuditError, suggestion
from dpaudit.core.settings import Settings, parse
from dpaudit.estimators import alpha_spending
from dpaudit.mechanisms import MECHANISMS, Mechanism
from dpaudit.mechanisms.plugin import Plugin
from dpaudit.recipes import own_mechanism
from dpaudit.tasks.settings import FROM_PYTHON, SYNTHETIC, TaskSettings
from dpaudit.verdicts.claim import Levels

SECTIONS = ("task", "mechanism", "adversary", "claim", "upper_bounds")
DEFAULT_MECHANISM, DEFAULT_ADVERSARY = "dp-sgd", "simulated-dimension"


class _Size(Settings):
    seed: int = Field(0, ge=0, lt=2**63, description="the same seed gives the same scores")
    models: int = Field(2000, ge=2, description="in total, both worlds")


class General(Levels, _Size):
    """The keys outside any section."""

    anytime: bool = Field(False, description="stop early if the claim is refuted; add models later")
    precision: float | None = Field(
        None, gt=0, description="anytime: stop when epsilon_gaussian is this near its estimate"
    )

    @model_validator(mode="after")
    def _can_stop_early(self) -> Self:
        if self.precision and not self.anytime:
            raise ValueError("precision: stopping on the scores is valid only with anytime = true.")
        if self.anytime and self.models < alpha_spending.FIRST:
            raise ValueError(
                f"models: an anytime audit first analyses {alpha_spending.FIRST} models."
            )
        return self


class UpperBounds(Settings):
    """The bounds that are too slow to compute unless they are asked for."""

    certified_monte_carlo: bool | Annotated[float, Field(gt=0, le=1e4)] | None = None
    """Whether to compute it, or about how many minutes of two cores it may take."""


class _PointClaim(Settings):
    epsilon: float = Field(ge=0)


@dataclass(frozen=True)
class Recipe:
    general: General
    task: TaskSettings
    mechanism: Mechanism
    adversary: Adversary
    claim: dict[str, Any]
    """Empty, or one `epsilon`, or the mechanism's settings as they are claimed to be."""
    upper_bounds: UpperBounds

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Recipe":
        """Validate nested tables, as TOML gives them."""
        for key, value in values.items():
            if key in SECTIONS and not isinstance(value, Mapping):
                raise AuditError(f"{key}: should be a table, [{key}], not {value!r}.")
            if key not in SECTIONS and key not in General.model_fields:
                raise AuditError(f"{key}: unknown key. {_nearest_key(key)}")
        sections = {name: dict(values.get(name, {})) for name in SECTIONS}
        task, mechanism, adversary, claim, upper_bounds = sections.values()
        _apply_defaults(chosen := mechanism_kind(mechanism.get("name")), sections)
        _apply_defaults(attacker := adversary_kind(adversary.get("name")), sections)
        _refuse_foreign_keys("mechanism", mechanism, chosen, MECHANISMS)
        _refuse_foreign_keys("adversary", adversary, attacker, ADVERSARIES)
        with plugins.user_code(f"mechanism.name: making {chosen.__name__}"):
            made = parse(chosen, mechanism, "mechanism")
        general = parse(General, {k: v for k, v in values.items() if k not in SECTIONS})
        settings, crafter = (
            parse(TaskSettings, task, "task"),
            parse(attacker, adversary, "adversary"),
        )
        if settings.data in SYNTHETIC and settings.synthetic_shape[1] < crafter.parameters:
            settings = settings.model_copy(update={"dimension": crafter.parameters})
        asked = parse(UpperBounds, upper_bounds, "upper_bounds")
        recipe = cls(general, settings, made, crafter, claim, asked)
        if (seen := recipe.adversary.sees) not in recipe.mechanism.threat_models:
            raise AuditError(
                f"adversary.name: {recipe.mechanism.name} has no {seen!r} threat model."
            )
        if isinstance(recipe.mechanism, Plugin):
            own_mechanism.require_plain(recipe.mechanism)
        recipe.claimed()
        return recipe

    def claimed(self) -> Mechanism | float:
        """The mechanism whose whole curve is claimed, or the one epsilon that is."""
        claim, seen = dict(self.claim), self.adversary.sees
        own = getattr(self.mechanism, "claimed_epsilon", None)
        if own is not None and "epsilon" not in claim:
            if others := [key for key in claim if key != "threat_model"]:
                raise AuditError(
                    f"claim.{others[0]}: the mechanism claims one epsilon, by claimed_epsilon. "
                    "Give either that or this key, not both."
                )
            if not claim:
                return own
            claim["epsilon"] = own
        # A whole curve is accounted for whichever observer attacks. One epsilon is the user's.
        made_for = claim.pop("threat_model", "final-model" if "epsilon" in claim else seen)
        if made_for not in (observers := self.mechanism.threat_models):
            raise AuditError(f"claim.threat_model: {suggestion(str(made_for), observers)}")
        if seen not in (made_for, "final-model"):
            raise AuditError(
                f"claim.threat_model: a claim about {made_for!r} cannot be judged by an attack "
                f"that sees more. If the claim covers this observer, set it to {seen!r}."
            )
        if "epsilon" in claim:
            if others := [key for key in claim if key != "epsilon"]:
                raise AuditError(f"claim.epsilon: give either this or claim.{others[0]}, not both.")
            return parse(_PointClaim, claim, "claim").epsilon
        if "name" in self.claim:
            raise AuditError("claim.name: a claim changes the mechanism's settings, not its kind.")
        values = self.mechanism.stated()
        for key, value in claim.items():
            assign(values, key, value, self.mechanism.exclusive_pairs())
        return parse(type(self.mechanism), values, "claim")

    def as_dict(self) -> dict[str, Any]:
        """Every setting, in a form that `of` reads back."""
        values = self.general.model_dump(exclude_none=True)
        unused = {"model", "hidden"} if self.task.data in SYNTHETIC else set()
        values["task"] = self.task.model_dump(exclude_none=True, exclude=unused)
        values["mechanism"] = self.mechanism.stated()
        values["adversary"] = self.adversary.model_dump(exclude_none=True)
        tables = {
            "claim": self.claim,
            "upper_bounds": self.upper_bounds.model_dump(exclude_none=True),
        }
        return values | {name: table for name, table in tables.items() if table}


def assign(table: dict[str, Any], key: str, value: Any, pairs: tuple[tuple[str, str], ...]) -> None:
    """Set `key`, and drop the setting that it stands in for."""
    for pair in pairs:
        if key in pair:
            table.pop(pair[pair[0] == key], None)
    table[key] = value


def mechanism_kind(name: Any) -> type[Mechanism]:
    if isinstance(name, str) and (name == FROM_PYTHON or plugins.is_plugin(name)):
        return own_mechanism.kind_of(name)
    name = DEFAULT_MECHANISM if name is None else str(name)
    if name not in MECHANISMS:
        raise AuditError(f"mechanism.name: unknown name {name!r}. {suggestion(name, MECHANISMS)}")
    return MECHANISMS[name]


def adversary_kind(name: Any) -> type[Adversary]:
    name = DEFAULT_ADVERSARY if name is None else str(name)
    if name == FROM_PYTHON or plugins.is_plugin(name):
        return Custom
    if name not in ADVERSARIES:
        raise AuditError(f"adversary.name: unknown name {name!r}. {suggestion(name, ADVERSARIES)}")
    return ADVERSARIES[name]


def _apply_defaults(kind: type[Mechanism | Adversary], sections: dict[str, dict[str, Any]]) -> None:
    for dotted, value in kind.defaults.items():
        section, _, key = dotted.partition(".")
        sections[section].setdefault(key, value)


def _refuse_foreign_keys(
    section: str, table: dict[str, Any], kind: type[Settings], others: Mapping[str, type[Settings]]
) -> None:
    for key in table:
        owners = [name for name, other in others.items() if key in other.model_fields]
        if owners and key not in kind.model_fields:
            raise AuditError(
                f"{section}.{key}: this key belongs to another {section}, such as {owners[0]!r}. "
                f"Remove it; `dpaudit init NAME` lists each {section}'s own keys."
            )


def _nearest_key(key: str) -> str:
    if key == "cases":
        return "Cases are tables, as in [cases.NAME]. To pick one, use --set case=NAME."
    sections: dict[str, type[Settings]] = {
        "task": TaskSettings,
        "mechanism": mechanism_kind(None),
        "adversary": adversary_kind(None),
    }
    for section, kind in sections.items():
        if key in kind.model_fields:
            return f"Did you mean '{section}.{key}'" + (" or 'models'?" if key == "model" else "?")
    return suggestion(key, [*General.model_fields, *SECTIONS, "sweep", "cases", "repeats"])
