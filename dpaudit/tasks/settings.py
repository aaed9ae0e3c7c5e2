"""A recipe's [task] section, and the objects from Python that can stand in for its names."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from dpaudit.core.settings import Settings

QUADRATIC, FLAT = SYNTHETIC = "quadratic", "flat"
FROM_PYTHON = "<python>"
"""Stands in a stored recipe for an object that was passed to `dpaudit.run`."""
_WIDTHS = {"convnet": [120, 84], "resnet": [64, 128, 256, 512], "transformer": [64, 64]}


class TaskSettings(Settings):
    """A recipe's [task] section."""

    data: str = Field(
        "digits",
        description="digits | randhie | fashion-mnist | cifar-10 | python-docs | quadratic | flat"
        " | a path",
    )
    model: str = Field(
        "mlp", description="linear | mlp | cnn | convnet | resnet | transformer | file.py:factory"
    )
    loss: str | None = Field(None, description="file.py:function, in place of cross-entropy")
    hidden: list[Annotated[int, Field(ge=1, le=10**9)]] = Field(
        [32],
        max_length=1000,
        description="the widths of the hidden layers, a resnet's stages or a transformer's blocks",
    )
    records: int | None = Field(
        None, ge=1, le=10**15, description="train on only this many records"
    )
    test_share: float | None = Field(
        None, ge=0, lt=1, description="held out for accuracy: 0.2 of built-in data, 0 of your own"
    )
    public_share: float = Field(0.0, ge=0, lt=1, description="of the rest, set aside as public")
    regularization: float = Field(0.0, ge=0, description="adds this x |w|^2 / 2 to every loss")
    precision: Literal["float32", "float64"] | None = Field(
        None, description="float32 | float64: by default, the model's own"
    )
    standardize: bool | None = Field(
        None, description="scale each feature to mean 0 and variance 1: by default, for tables"
    )
    label: str | None = Field(None, description="the label's column in a table")
    drop: list[str] | None = Field(None, description="a table's columns to leave out")
    header: bool | None = Field(None, description="whether a table's first row is names")
    decimal: Literal[".", ","] | None = Field(None, description="a table's decimal mark")
    sheet: str | None = Field(None, description="a workbook's sheet: its name or number")
    folder: str | None = Field(None, description="where Fashion-MNIST's or CIFAR-10's files are")
    dimension: int | None = Field(
        None, ge=1, description="quadratic or flat: its parameters, 20 by default"
    )
    strong_convexity: float | None = Field(
        None, ge=0, description="quadratic: the least curvature, 0.5 by default"
    )
    smoothness: float | None = Field(
        None, ge=0, description="quadratic: the largest, by default the same"
    )

    @model_validator(mode="before")
    @classmethod
    def _published_widths(cls, values: Any) -> Any:
        widths = _WIDTHS.get(str(values.get("model"))) if isinstance(values, dict) else None
        return values if widths is None else {"hidden": widths} | values

    @field_validator("label", "drop", "sheet", mode="before")
    @classmethod
    def _columns_as_text(cls, value: Any, info: ValidationInfo) -> Any:
        """A column or a sheet may be a number, and a column to drop need not be in a list."""
        given = value if isinstance(value, list) else [value]
        names = [str(name) if type(name) is int else name for name in given]
        return names if info.field_name == "drop" or isinstance(value, list) else names[0]

    @property
    def synthetic_shape(self) -> tuple[int, int]:
        """A synthetic task's numbers of records and of parameters."""
        return self.records or 1000, self.dimension or 20

    @property
    def curvature_range(self) -> tuple[float, float]:
        least, most = self.strong_convexity, self.smoothness
        if self.data == FLAT:
            return 0.0, 0.0
        if least is None:
            least = 0.5 if most is None else min(0.5, most)
        return least, least if most is None else most

    @model_validator(mode="after")
    def _fits_the_data(self) -> Self:
        if self.data not in SYNTHETIC and self.dimension is not None:
            raise ValueError('dimension: only the tasks "quadratic" and "flat" have this key.')
        for key in ("strong_convexity", "smoothness"):
            if self.data != QUADRATIC and getattr(self, key) is not None:
                raise ValueError(f'{key}: only the task data = "quadratic" has this key.')
        if self.data in SYNTHETIC and self.regularization:
            raise ValueError("regularization: set the quadratic's strong_convexity instead.")
        if self.data in SYNTHETIC and self.loss not in (None, FROM_PYTHON):
            raise ValueError("loss: a synthetic task has its own losses.")
        if self.drop and self.data in (*SYNTHETIC, FROM_PYTHON):
            raise ValueError("drop: only a table from a file has columns to drop.")
        if self.curvature_range[0] > self.curvature_range[1]:
            raise ValueError("smoothness: it cannot be below strong_convexity.")
        return self


@dataclass(frozen=True)
class Supplied:
    """Objects passed from Python, which take the place of the recipe's names."""

    model: Any = None
    data: Any = None
    loss: Any = None
    adversary: Any = None
    mechanism: Any = None

    @property
    def markers(self) -> dict[str, str]:
        """The settings that record which objects were passed."""
        passed = {
            "task.model": self.model,
            "task.data": self.data,
            "task.loss": self.loss,
            "adversary.name": self.adversary,
        }
        return {key: FROM_PYTHON for key, value in passed.items() if value is not None}
