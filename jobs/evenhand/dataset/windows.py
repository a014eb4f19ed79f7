"""Goes back in a fold's training events, for a model that learns from its own held-out events."""

import datetime as dt
import hashlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import pandas as pd

from evenhand.dataset.folds import Fold, build_folds, inner_split
from evenhand.dataset.numbered_log import NumberedLog
from evenhand.dataset.selection import Selection
from evenhand.dataset.settings import HistoryContent, Popularity, Prepare, Split
from evenhand.dataset.splits import split_selection
from evenhand.dataset.table_store import TableStore
from evenhand.dataset.training import Training, Window
from evenhand.recommend.rules.rulebook import Rulebook
from evenhand.recommend.rules.settings import Rules

# A shop may close for some weeks, but after so many empty windows in a row its log has a gap.
MAX_EMPTY_WINDOWS = 4


@dataclass
class TrainingWindows:
    """Splits a log's folds again and again, as its split would, and makes each earlier fold once.

    The window before the final fold is then the test fold, and the one before that the validation
    fold, so that what one has fitted serves the others.
    """

    log: NumberedLog
    # Gives a row for each item of the log.
    describe: Callable[[], pd.DataFrame]
    prepare: Prepare
    split: Split
    zone: dt.tzinfo
    head: Popularity
    rules: Rules
    inputs: Collection[HistoryContent]
    # Where the earlier fold of each name keeps its tables.
    tables_of: Callable[[str], TableStore]
    _adopted: dict[str, Training] = field(default_factory=dict)
    _made: dict[str, Training | None] = field(default_factory=dict)
    _before: dict[tuple[str, Split], Selection] = field(default_factory=dict)

    def adopt(self, fold: Fold) -> Fold:
        """The same fold, whose training can go back through its `windows`."""
        training = replace(self._linked(fold), test_training=partial(self._test, fold.selection))
        self._adopted[_name(fold.selection)] = training
        return replace(fold, training=training)

    def _test(self, selection: Selection) -> Training | None:
        """The test fold's training, if this is the selection of the final or a validation fold."""
        if self.split.method == "none" or len(selection.cuts) == 1:
            return None
        if selection.cuts:
            return self._adopted.get(_name(replace(selection, cuts=selection.cuts[:1])))
        selection = self._divided(selection, self.split)
        return self._adopted.get(_name(selection)) or self._fold(_name(selection), selection)

    def _linked(self, fold: Fold) -> Training:
        windows = partial(self._windows, fold.selection)
        return replace(fold.training, repeats=fold.selection.repeats, windows=windows)

    def _windows(self, selection: Selection) -> Iterator[Window]:
        by, found = inner_split(self.split, self.log.has_times), False
        for window in self._steps(selection, by):
            found = True
            yield window
        # A log that is too short for the days, or ends after a long gap, still has a newest part.
        if by.days and not found:
            yield from self._steps(selection, by.model_copy(update={"days": None}))

    def _steps(self, selection: Selection, by: Split) -> Iterator[Window]:
        empty = 0
        while empty < MAX_EMPTY_WINDOWS:
            selection = self._divided(selection, by)
            name = _name(selection)
            training = self._adopted.get(name) or self._fold(name, selection)
            empty = 0 if training else empty + 1
            if not training:
                continue
            try:
                yield Window(training, Rulebook(self.rules, training.catalogue).exclusions)
            finally:
                # Nobody will score users with these models.
                if name not in self._adopted:
                    training.release_models()

    def _divided(self, selection: Selection, by: Split) -> Selection:
        if (key := (_name(selection), by)) not in self._before:
            days = self.prepare.window_days
            self._before[key] = split_selection(self.log.timelines, selection, by, self.zone, days)
        return self._before[key]

    def _fold(self, name: str, selection: Selection) -> Training | None:
        if name not in self._made:
            asked = {name: selection}, self.head, self.inputs, self.tables_of
            fold = build_folds(self.log, self._described, *asked).by_name.get(name)
            self._made[name] = self._linked(fold) if fold else None
        return self._made[name]

    @cached_property
    def _described(self) -> pd.DataFrame:
        return self.describe()


def _name(selection: Selection) -> str:
    """What tells apart the folds of one log: their cuts."""
    return hashlib.sha256(json.dumps(selection.to_json()["cuts"]).encode()).hexdigest()[:12]
