"""The section `guarantees` of a pipeline file."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from evenhand import limits
from evenhand.recommend.rules.base import id_as_written
from evenhand.settings import Settings

# What `each` says for a guarantee to every single item.
EACH_ITEM = "item"
COVERAGE_KEY = "coverage"

UpToAll = Annotated[float, Field(gt=0, le=1)]


class ExposureGuarantee(Settings):
    """A floor, a ceiling or both on the exposure of each value of a column, such as each seller.

    A value's exposure is the share of all places on all lists that its items have. An item with
    several values counts for each, and values are compared whatever their case.
    """

    each: str = Field(min_length=1)
    """A column of the items file, or `item` for each single item."""
    at_least: PositiveFloat | None = None
    """The floor. With `of` or `shares`, it is a multiple of the value's own share, so 0.5 is half
    of it. Otherwise it is a share of all places, the same for each value that has an item on
    offer."""
    at_most: PositiveFloat | None = None
    """The ceiling, in the same terms."""
    of: Literal["sales", "catalogue"] | None = None
    """What a value's own share is. With `sales`, it is its share of the goal events of the last 90
    days, or of all of them in a log without times. With `catalogue`, it is its share of the items
    that have events. Only the items on offer count in either. Such a floor is rounded down to whole
    places, so a very small supplier has none. Such a ceiling is rounded up, is 0 for a value with
    no sales, and does not bind a value whose items have no events at all."""
    shares: dict[str, UpToAll] | None = Field(None, min_length=1)
    """In place of `of`, the shares of some values, as in `{acme: 0.02}`. Other values are not
    bound. Alone, these are floors, as with `at_least: 1`. An item needs no events to count here if
    the items file lists it."""
    by: Literal["places", "rank"] = "places"
    """With `rank`, a place weighs 1 / log2(rank + 1), as in nDCG, so that a floor cannot be met
    cheaply at the bottom of the lists."""

    @property
    def floor(self) -> float | None:
        """`at_least`, or 1 where `shares` stand alone."""
        return 1 if self.at_least is None and self.at_most is None else self.at_least

    @property
    def column(self) -> str | None:
        """The column of the items file that it reads, if it is not for each item."""
        return None if self.each.strip().lower() == EACH_ITEM else self.each

    @property
    def promise(self) -> str:
        """What it guarantees, in words, such as "each maker at least 50% of its share of sales"."""
        bounds = {"at least": self.floor, "at most": self.at_most}
        amounts = " and ".join(f"{side} {100 * x:g}%" for side, x in bounds.items() if x)
        whole = {"sales": "its share of sales", "catalogue": "its share of the catalogue"}
        of = "its stated share" if self.shares else whole.get(self.of or "", "all places")
        weighted = ", weighted by rank" if self.by == "rank" else ""
        return f"each {'named ' if self.shares else ''}{self.each} gets {amounts} of {of}{weighted}"

    def scaled(self, factor: float) -> Self:
        """Returns a copy whose floor is multiplied by the factor, and its ceiling divided."""
        floor = self.floor and _rounded(self.floor * factor)
        ceiling = self.at_most and _rounded(self.at_most / factor)
        if ceiling and not (self.of or self.shares):
            ceiling = min(ceiling, 1)
        return self.model_copy(update={"at_least": floor, "at_most": ceiling})

    @field_validator("shares", mode="before")
    @classmethod
    def _values_are_text(cls, shares: Any) -> Any:
        if not isinstance(shares, dict):
            return shares
        by_text = {id_as_written(value): share for value, share in shares.items()}
        if len({str(value).strip().casefold() for value in by_text}) < len(shares):
            raise ValueError("it names one value twice")
        return by_text

    @model_validator(mode="after")
    def _is_a_bound(self) -> Self:
        if self.of and self.shares:
            raise ValueError("give either `of` or `shares`, since both say what a value's share is")
        if not (self.at_least or self.at_most or self.shares):
            raise ValueError("give `at_least`, `at_most` or `shares`")
        if self.at_least and self.at_most and self.at_least > self.at_most:
            raise ValueError("`at_least` is above `at_most`")
        if not (self.of or self.shares) and max(self.at_least or 0, self.at_most or 0) > 1:
            raise ValueError(
                "without `of`, a bound is a share of all places, so write 0.2 for 20%; for a "
                "multiple of the value's own share, add `of: sales`"
            )
        return self


class Guarantees(Settings):
    """What all the lists together must hold, after the re-rankers, the rules and the fallback.

    The run replaces the entries that cost the least score, and reports how near that is to the
    optimum. The rules that forbid items, caps, pins, new items and FA*IR's table all win over a
    guarantee, which in turn wins over boosts and the other re-rankers. If one cannot be met, the
    gate refuses the lists, and says how much of it can be.
    """

    coverage: UpToAll | None = None
    """The least share of the catalogue that is on some list. The catalogue is every item that has
    events, so blocked and idle items put 1 out of reach."""
    exposure: tuple[ExposureGuarantee, ...] = Field((), max_length=limits.MAX_GUARANTEES)
    """Up to 10 floors and ceilings, as in `[{each: seller, at_least: 0.5, of: sales}]`."""

    def __bool__(self) -> bool:
        return bool(self.coverage or self.exposure)

    def by_key(self) -> dict[str, ExposureGuarantee]:
        """Returns those under `exposure` by their keys, such as "exposure.0"."""
        return {f"exposure.{number}": each for number, each in enumerate(self.exposure)}

    def promises(self) -> dict[str, str]:
        """Returns what each guarantee promises, in words, by its key."""
        promises = {key: each.promise for key, each in self.by_key().items()}
        if self.coverage:
            promises[COVERAGE_KEY] = f"at least {100 * self.coverage:g}% of the catalogue is listed"
        return promises

    def columns(self) -> list[tuple[str, str]]:
        """Returns the columns of the items file that they read, as (key, column)."""
        return [(f"{key}.each", each.column) for key, each in self.by_key().items() if each.column]

    @property
    def has_floor_above_ceiling(self) -> bool:
        """A file cannot ask for that, but `scaled` can lead to it."""
        return any((each.floor or 0) > each.at_most for each in self.exposure if each.at_most)

    @property
    def places_untrained_items(self) -> bool:
        """Whether a list may get items of the items file that have no events."""
        return any(each.shares and each.floor for each in self.exposure)

    def scaled(self, factor: float, keys: Collection[str] | None = None) -> Self:
        """Returns the guarantees that ask `factor` times as much: all, or those with these keys."""
        keys = self.promises() if keys is None else keys
        exposure = (x.scaled(factor) if key in keys else x for key, x in self.by_key().items())
        coverage = self.coverage
        if coverage and COVERAGE_KEY in keys:
            coverage = min(_rounded(coverage * factor), 1)
        return self.model_copy(update={"coverage": coverage, "exposure": tuple(exposure)})


def _rounded(number: float) -> float:
    """Keeps three digits, so that a scaled setting can be written into a pipeline file."""
    return float(f"{number:.3g}")
