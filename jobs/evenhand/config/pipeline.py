"""The top level of a pipeline file, and the checks that involve several of its sections."""

import re
import zoneinfo
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from evenhand import limits
from evenhand.config.compare import CompareSettings
from evenhand.config.delivery import AnyTarget
from evenhand.config.schedule import ScheduleSettings
from evenhand.dataset.settings import HistoryContent, Popularity, Prepare, Signal, Split
from evenhand.ingest.settings import (
    ItemsSettings,
    Origin,
    SourceSettings,
    UsersSettings,
    ValidationSettings,
)
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import check_steps
from evenhand.recommend.shelves import USER, Shelf, ShelfName, check_lists_for
from evenhand.settings import Settings, Share
from evenhand.spark.settings import SparkSettings


class GateSettings(Settings):
    """The checks that lists must pass to go live. `null` switches a drop or the silence check off.

    A drop is a share of the value on the latest earlier published date. If the run's own date has
    lists already, it is enough to pass against either. The checks for unknown, blocked, duplicate
    and seen items have no setting.
    """

    max_ndcg_drop: Share | None = 0.5
    """The largest drop in nDCG."""
    max_users_drop: Share | None = 0.2
    """The largest drop in the users whom the model serves."""
    max_events_drop: Share | None = 0.2
    """The largest drop in all events up to the date, and in the goals among them."""
    max_items_drop: Share | None = 0.2
    """The largest drop in the log's items that the items file lists as available."""
    min_test_users: NonNegativeInt = 200
    """nDCG is compared only once a version has had this many test users."""
    max_silent_days: NonNegativeInt | None = 14
    """How many days the newest event may lie before the run's date."""
    floors: dict[str, float] = Field(default_factory=dict)
    """The lowest values of [metrics](metrics.md) on held-out events after the last step, as in
    `{aplt: 0.1}`, or `{together/ndcg: 0.15}` for a shelf. `worst_group_ndcg` is that of the
    [group of users](../guides/groups.md) that is served worst. They do not bound the exposure of
    the published lists, whose coverage is higher."""
    ceilings: dict[str, float] = Field(default_factory=dict)
    """The highest values, likewise."""


class RetentionSettings(Settings):
    """When the next run removes old versions and their MLflow models. Their metrics stay in MLflow.

    The live date, the one before it and unfinished runs are spared, and so is every published date
    while MLflow or the delivery target is behind. Once lists are live, a trial removes nothing.
    """

    days: int = Field(30, ge=0, le=36_500)
    """Counted from when a version was written. Spark's logs and the leftovers of failed runs are
    kept as long, but at least a week."""


def _default_split_method(earlier: dict[str, Any]) -> Literal["time", "last_per_user"]:
    """Returns the method of a split that names none, given the settings that come before it."""
    return "last_per_user" if "source" in earlier and not earlier["source"].has_times else "time"


class Pipeline(Recipe):
    """A pipeline is a recipe, with the log that it learns from and all that happens to its lists.

    Only `name` and `source` are required, and an unknown key is an error. Paths are relative to the
    pipeline file.
    """

    name: str
    """Names the pipeline's folder in the home, its DAGs, its MLflow experiment and its model. It
    has up to 63 letters, digits, `_` or `-`."""
    source: SourceSettings
    """The log of events."""
    timezone: str = "UTC"
    """A zone such as `Europe/London`. It bounds the days, and applies to times with no offset."""
    items: ItemsSettings | None = None
    """The items file, with titles, categories and stock."""
    users: UsersSettings | None = None
    """The users file, with attributes such as a country or a segment."""
    validation: ValidationSettings = ValidationSettings()
    """What the events must pass before anything is trained."""
    prepare: Prepare = Prepare()
    """Which events the models learn from."""
    split: Split = Field(
        default_factory=lambda earlier: Split(method=_default_split_method(earlier))
    )
    """Which events are held out to measure the lists."""
    popularity: Popularity = Popularity()
    """How popularity is measured, and which items are the long tail."""
    reasons: bool = False
    """Adds the column `because` to users' lists: the item of their history that adds most to the
    recommendation's score."""
    shelves: dict[ShelfName, Shelf] = Field({}, max_length=limits.MAX_SHELVES)
    """Up to 20 further sets of lists beside the main one, by name."""
    gate: GateSettings = GateSettings()
    """What the lists must pass to go live."""
    retention: RetentionSettings = RetentionSettings()
    """How long versions are kept."""
    delivery: AnyTarget | None = None
    """A place outside the home that is kept equal to the live lists. Without a `type`, it is
    `postgres`."""
    schedule: ScheduleSettings = ScheduleSettings()
    """When and how Airflow runs the pipeline."""
    compare: CompareSettings | None = None
    """What `evenhand compare` tries. Nightly runs ignore it."""
    spark: SparkSettings = SparkSettings()
    """Where Spark runs, and its settings."""

    @property
    def zone(self) -> zoneinfo.ZoneInfo:
        return zoneinfo.ZoneInfo(self.timezone)

    @property
    def origins(self) -> list[Origin]:
        """Where the log is, and the items and the users if there are any."""
        return [origin for origin in (self.source, self.items, self.users) if origin]

    def recipes(self) -> list[Recipe]:
        """Its own recipe, its shelves', and any that `compare` tries."""
        of_shelves = (shelf.recipe(self) for shelf in self.shelves.values())
        return [self.but(), *of_shelves, *(self.compare.recipes(self) if self.compare else [])]

    @property
    def has_item_or_column_shelf(self) -> bool:
        """Whether a shelf is for items or values, and so is tested on baskets."""
        return any(shelf.for_ != USER for shelf in self.shelves.values())

    def named_columns(self) -> list[str]:
        """The columns that its shelves and recipes name. Only a shelf's may be of the users."""
        recipes = self.recipes()
        return [
            *(shelf.column for shelf in self.shelves.values() if shelf.column),
            *(name for recipe in recipes for _, name in recipe.rules.columns()),
            *(name for recipe in recipes for _, name in recipe.guarantees.columns()),
            *(
                name
                for recipe in recipes
                for step in recipe.rerank
                for name in step.needs().columns
            ),
        ]

    @property
    def needs_items_without_events(self) -> bool:
        """Whether items that only the items file knows may be on a list, or have one."""
        is_placed = any(recipe.places_untrained_items for recipe in self.recipes())
        return is_placed or self.has_item_or_column_shelf

    def inputs(self) -> set[HistoryContent]:
        """What any of its models reads of the events, such as their values or their times."""
        return {read for recipe in self.recipes() for read in recipe.inputs()}

    def all_signals(self) -> set[Signal]:
        """The measures of popularity that any of its re-rankers reads."""
        return {signal for recipe in self.recipes() for signal in recipe.signals()}

    @field_validator("name")
    @classmethod
    def _is_a_plain_name(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", name):
            raise ValueError("it names a folder and a DAG, so use up to 63 letters, digits, _ or -")
        return name

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, name: str) -> str:
        try:
            zoneinfo.ZoneInfo(name)
            # Files among the zones that Arrow and Java lack, or that differ between machines.
            if re.match(r"localtime|posix|right/|Factory", name):
                raise ValueError
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"{name!r} is not a time zone such as Europe/London") from None
        return name

    @field_validator("split", mode="before")
    @classmethod
    def _has_a_method(cls, split: Any, info: ValidationInfo) -> Any:
        if isinstance(split, dict) and not (split.get("at") or split.get("days")):
            method = "last_per_user" if split.get("events") else _default_split_method(info.data)
            return {"method": method} | split
        return split

    @model_validator(mode="after")
    def _shelves_fit_the_recipe(self) -> Self:
        for name, shelf in self.shelves.items():
            try:
                shelf.recipe(self)
            except ValueError as error:
                cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
                raise ValueError(f"shelves.{name}: {cause}".replace("Value error, ", "")) from None
        if self.delivery:
            self.delivery.check_shelves(self.shelves)
        return self

    @model_validator(mode="after")
    def _recipes_make_lists_for_users(self) -> Self:
        check_lists_for(self, USER)
        if self.compare:
            for model in self.compare.all_models():
                self.rules.check(model, self.k)
            check_steps(self.compare.all_steps(), self.k)
            for recipe in self.compare.recipes(self):
                check_lists_for(recipe, USER)
        return self

    @model_validator(mode="after")
    def _has_the_times_it_needs(self) -> Self:
        needs = {
            "split.at": self.split.at,
            "split.days": self.split.days and self.split.method == "time",
            "split.method: time": self.split.method == "time",
            "prepare.window_days": self.prepare.window_days,
            **{key: True for recipe in self.recipes() for key in recipe.rules.needing_times()},
            "popularity.recent_head_days": self.popularity.recent_head_days,
            "popularity.popcount.recency": self.popularity.popcount.recency != "none",
        }
        for setting, is_set in needs.items():
            if is_set and not self.source.has_times:
                raise ValueError(f"{setting} needs times, but source.time_format is none")
        return self

    @model_validator(mode="after")
    def _has_the_weights_it_needs(self) -> Self:
        if self.popularity.popcount.weight == "type" and not self.source.type_weights:
            raise ValueError("popularity.popcount.weight: type needs source.type_weights")
        return self

    @model_validator(mode="after")
    def _reads_the_weights_it_has(self) -> Self:
        models = (model for recipe in self.recipes() for model in recipe.models())
        is_read = any(model.reads_type_weights for model in models)
        if self.source.type_weights and not (is_read or self.popularity.popcount.weight == "type"):
            reads = " with input: value" if self.model.input == "value" else ""
            raise ValueError(
                f"source.type_weights has no effect on the model {self.model.type}{reads}: "
                "remove it, or use a model that weighs events, such as auto or als"
            )
        return self

    @model_validator(mode="after")
    def _has_the_coordinates_it_needs(self) -> Self:
        models = (model for recipe in self.recipes() for model in recipe.models())
        needs = [f"model {model.type}" for model in models if model.needs_coordinates]
        if self.prepare.require_location:
            needs.append("prepare.require_location")
        needs += [key for recipe in self.recipes() for key in recipe.rules.needing_coordinates()]
        if needs and not (self.items and self.items.columns.lat and self.items.columns.lon):
            raise ValueError(f"{needs[0]} needs coordinates: set items.columns.lat and lon")
        return self
