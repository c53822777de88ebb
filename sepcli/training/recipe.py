"""A recipe: the TOML file that describes how one weights file is trained. Field names are its keys."""

import copy
import tomllib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from sepcli.data.config import AugmentationConfig, DataConfig, Probability
from sepcli.errors import SepcliError, UsageError
from sepcli.settings import parse_dataclass

Positive = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(gt=0)]


@dataclass(frozen=True)
class BatchVariant:
    """A kind of batch that is drawn besides the main one. An omitted key has the value in `[train]`."""

    probability: Probability
    speakers: Count | None = None
    batch: Count | None = None
    seconds: Positive | None = None
    conditions: dict[str, Any] = field(default_factory=dict)

    def override_conditions(self, conditions: AugmentationConfig) -> AugmentationConfig:
        return parse_dataclass(AugmentationConfig, asdict(conditions) | self.conditions)


@dataclass(frozen=True)
class TrainingConfig:
    minutes: Positive = 60.0
    steps: Count | None = None
    batch: Count = 4
    seconds: Positive = 2.5
    speakers: Count | None = None
    variants: tuple[BatchVariant, ...] = ()
    optimiser: Literal["soap", "muon", "adamw"] = "soap"
    learning_rate: Positive = 2e-3
    warmup_steps: Count = 50
    hold: Annotated[float, Meta(ge=0, lt=1)] = 0.5
    weight_decay: float = 0.01
    target: Literal["waveform", "irm", "ibm", "lips", "separator", "refiner", "angular-margin"] = "waveform"
    ibm_threshold_db: float = 0.0
    margin: Annotated[float, Meta(ge=0, le=1)] = 0.2
    baseline: str = "sandglasset"
    clip: Positive = 5.0
    average: Probability = 0.998
    mixed_precision: bool = True
    compile: bool = False
    save_minutes: Positive = 2.0
    dev_minutes: Positive = 10.0
    seed: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if (total := sum(variant.probability for variant in self.variants)) > 1:
            raise ValueError(f"the probabilities of train.variants must sum to at most 1, got {total:g}")


@dataclass(frozen=True)
class Recipe:
    data: DataConfig
    model: dict[str, Any] = field(default_factory=dict)
    """`architecture`, and that architecture's config."""
    start_from: str | None = None
    refiner_from: str | None = None
    """A model whose refiner initializes this one's."""
    rate: Count | None = None
    conditions: AugmentationConfig = AugmentationConfig()
    train: TrainingConfig = TrainingConfig()
    stages: tuple[Any, ...] = ()
    """The recipes that run before this one. Each starts from the weights of the one before it."""
    average_with_stage: Count | None = None
    """The final weights are the mean of the last stage's and this earlier stage's, counted from 1."""

    def __post_init__(self) -> None:
        if "architecture" not in self.model and not self.start_from:
            raise ValueError("expected model.architecture or start_from, got neither")
        for variant in self.train.variants:
            variant.override_conditions(self.conditions)


def read_recipe(
    path: Path, overrides: Sequence[str] = (), start_from: str | None = None, minutes: float | None = None
) -> Recipe:
    """Each of `overrides` is a line of TOML, such as `train.batch=8`, and applies to every stage.

    A `start_from`, as an argument or an override, replaces the earlier stages. `minutes` is divided among
    the stages in proportion to their `train.minutes`.
    """
    changes: dict[str, Any] = {}
    for override in overrides:
        try:
            changes = _merge_tables(changes, tomllib.loads(override))
        except tomllib.TOMLDecodeError as error:
            raise UsageError(
                f"--set {override}: expected KEY=VALUE in TOML, with strings in quotes"
            ) from error
    changes |= {"start_from": start_from} if start_from else {}
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        stage_tables = changes.pop("stages", values.pop("stages", []))
        if not isinstance(stage_tables, list) or not all(isinstance(table, dict) for table in stage_tables):
            raise ValueError(f"stages must be an array of tables, written [[stages]], got {stage_tables!r}")
        tables = (
            [values]
            if "start_from" in changes
            else [*(_merge_tables(values, t) for t in stage_tables), values]
        )
        recipes = [parse_dataclass(Recipe, _merge_tables(table, changes)) for table in tables]
        if minutes is not None:
            scale = minutes / sum(recipe.train.minutes for recipe in recipes)
            budgets = ({"train": {"minutes": recipe.train.minutes * scale}} for recipe in recipes)
            recipes = [
                parse_dataclass(Recipe, _merge_tables(_merge_tables(table, changes), budget))
                for table, budget in zip(tables, budgets, strict=True)
            ]
        if (stage_number := recipes[-1].average_with_stage or 0) > len(stage_tables):
            raise ValueError(
                f"average_with_stage must be at most the number of [[stages]], {len(stage_tables)}, "
                f"got {stage_number}"
            )
    except UnicodeDecodeError as error:
        raise SepcliError(
            f"{path}: expected UTF-8 text, found the byte {error.object[error.start]:#x}"
        ) from error
    except ValueError as error:
        raise SepcliError(f"{path}: {error}") from error
    return replace(recipes[-1], stages=tuple(recipes[:-1]))


def _merge_tables(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = copy.copy(values)
    for key, change in changes.items():
        is_table = isinstance(change, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge_tables(merged[key], change) if is_table else change
    return merged
