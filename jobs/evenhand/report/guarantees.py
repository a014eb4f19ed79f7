"""What a report and a printed summary say of guarantees, in a size that no catalogue changes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evenhand.metrics.evaluation import Interval
from evenhand.metrics.list_stats import Metrics, metric_of
from evenhand.recommend.guarantee_settings import ExposureGuarantee, Guarantees
from evenhand.recommend.guarantees.enforce import Enforced
from evenhand.recommend.guarantees.summary import GuaranteeSummary
from evenhand.recommend.recipe import Recipe, step_by_step
from evenhand.recommend.shelves import MAIN
from evenhand.report.wording import format_number

# The page names so many values of one guarantee.
MAX_ROWS = 20
# Where there are more, a chart stands for all of them, at these quantiles.
QUANTILES = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class ValueTable:
    """The page's part of one guarantee's table: first the unmet values, and then the costliest."""

    guarantee: ExposureGuarantee
    # Rows of `outcome.table_of_groups`, with None for what does not apply.
    rows: list[dict[str, Any]]
    # How many values are left out, and their cost together.
    others: int
    cost_of_others: float
    # A format with enough decimals for the smallest bound among the rows.
    share_style: str
    # For "before" and "after", the `QUANTILES` of exposure over floor. Empty if few have a floor.
    of_floor: dict[str, list[float]]

    @staticmethod
    def of(guarantee: ExposureGuarantee, table: pd.DataFrame) -> "ValueTable":
        table = table.sort_values(["met", "cost", "share_after"], ascending=[True, False, False])
        shown, others = table.iloc[:MAX_ROWS], table.iloc[MAX_ROWS:]
        bounds = shown[["floor", "ceiling"]].to_numpy(float)
        smallest = bounds[bounds > 0].min(initial=1)
        with_floor, of_floor = table[table["floor"] > 0], {}
        if len(with_floor) > MAX_ROWS:
            measure = "share_by_rank" if guarantee.by == "rank" else "share"
            for when in ("before", "after"):
                ratios = with_floor[f"{measure}_{when}"] / with_floor["floor"]
                of_floor[when] = np.quantile(ratios, QUANTILES, method="lower").tolist()
        return ValueTable(
            guarantee,
            rows=shown.astype(object).where(shown.notna(), None).to_dict("records"),
            others=len(others),
            cost_of_others=float(others["cost"].sum()),
            share_style=f".{max(2, -1 - math.floor(math.log10(smallest)))}%",
            of_floor=of_floor,
        )


@dataclass(frozen=True)
class ShelfGuarantees:
    """What became of one shelf's guarantees."""

    shelf: str
    summary: GuaranteeSummary
    # By key, for each guarantee but coverage.
    tables: dict[str, ValueTable]
    # The nDCG on held-out events before the guarantees' step and after it, if it was measured.
    ndcg: tuple[float, float] | None

    @staticmethod
    def of(
        shelf: str, recipe: Recipe, enforced: Enforced, metrics: dict[str, Metrics]
    ) -> "ShelfGuarantees":
        """`metrics` has those of the recipe's steps by label, as a run records them."""
        *_, previous_step, last_step = step_by_step(recipe)
        before, after = (metric_of(metrics, label, "ndcg") for label in (previous_step, last_step))
        tables = {
            key: ValueTable.of(guarantee, enforced.table[enforced.table["key"] == key])
            for key, guarantee in recipe.guarantees.by_key().items()
        }
        ndcg = None if before is None or after is None else (before, after)
        return ShelfGuarantees(shelf, enforced.summary, tables, ndcg)

    @property
    def is_main(self) -> bool:
        return self.shelf == MAIN


def opening_on_guarantees(shelves: Sequence[ShelfGuarantees]) -> list[str]:
    """Returns a sentence for each shelf's guarantees that hold, and one for those that do not."""
    sentences = []
    for shelf in shelves:
        lists = "The lists" if shelf.is_main else f"The lists of the shelf {shelf.shelf}"
        for verb, is_missed in (("keep", False), ("fail to keep", True)):
            promises = [x.promise for x in shelf.summary.outcomes if bool(x.missed) == is_missed]
            if promises:
                that = " and that ".join(promises)
                sentences.append(f"{lists} {verb} the guarantee that {that}.")
    return sentences


def format_loss(share: float) -> str:
    """Prints a loss of score as a change. It can be a gain, where it undoes a re-ranker's work."""
    return format_number(-share, "+z.2%")


def format_gap(gap: float) -> str:
    """A gap is an upper bound, so it is rounded up."""
    return f"{math.ceil(round(gap * 10_000, 3)) / 10_000:.2%}"


class GuaranteeCost(NamedTuple):
    """What a comparison found for one multiple of the pipeline file's guarantees."""

    factor: float
    guarantees: Guarantees
    # The keys of those that cannot be met. The figures are then of lists that meet a part of them.
    broken: list[str]
    score_loss: float
    # On test data. Changes count from the file's own recipe without its guarantees.
    ndcg_change: Interval | None
    metrics: Metrics

    @property
    def name(self) -> str:
        return f"guarantees × {self.factor:g}"

    @property
    def promise(self) -> str:
        return "; ".join(self.guarantees.promises().values())

    @property
    def only_floor(self) -> float | None:
        """The floor or the coverage, if that one figure is all that the guarantees ask for."""
        exposure = self.guarantees.exposure
        floors = list(filter(None, [self.guarantees.coverage, *(each.floor for each in exposure)]))
        return floors[0] if len(floors) == 1 and not any(x.at_most for x in exposure) else None
