"""Shelves: a pipeline's named sets of lists. The main list is the shelf named `MAIN`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_serializer, field_validator

from evenhand import limits
from evenhand.models.base import AnyModel, Model, built_in_types
from evenhand.recommend.guarantee_settings import Guarantees
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import AnyChain
from evenhand.recommend.rules.settings import Rules
from evenhand.settings import Settings

# The name of the main list. No other shelf can have it, and being empty, it is the shelf of any key
# that has no "shelf/" before it, such as a floor of the gate.
MAIN = ""
# What a shelf's lists can be `for`, besides a column of the items or of the users.
USER, ITEM = "user", "item"


class Shelf(Settings):
    """A further set of lists beside the main one: for each user, item, category or country.

    Its recipe is the pipeline's, with the changes that it states. All shelves are part of one
    version, so they pass the gate, go live and roll back together. A shelf's name has up to 30
    lower-case letters, digits or `_`, starts with a letter, and cannot end in `visitors`.
    """

    for_: str = Field(USER, alias="for", min_length=1)
    """Whose lists these are. With `user`, each user has one. With `item`, each item of the log and
    of the items file has one, a blocked or idle item too. No item is on its own list, geographic
    rules count from that item's place, and the time grows with the square of the catalogue. With
    the name of a column of the items file, each value of that column has a list of the items with
    that value. Its fallback ends with the items that have no events, so a new category has a list
    at once. With the name of an attribute of the users, such as `country`, each of its 50 commonest
    values that 20 users have gets a list, which leans to what those users take. If the items have a
    column of that name too, write `users.country`."""
    model: AnyModel | None = None
    """By default, a shelf for users has the pipeline's model, and one for a column has `trending`.
    A shelf for items has the pipeline's model if that finds similar items by their factors, and
    `als` otherwise. Other models for items see the item as a history of one; `auto`, `hybrid`,
    `repeat`, `user_knn` and the geographic models are not allowed there. A shelf for a column takes
    `trending` or `popular`, and for a column of the items also `random` or a custom model. Equal
    models are fitted once for all shelves, unless `rules.repeats` differs."""
    rerank: AnyChain | None = None
    """The shelf's chain of re-rankers, if not the pipeline's. An accuracy budget finds its strength
    for each shelf separately."""
    rules: Rules = Rules()
    """Each key that is given replaces the pipeline's, except `block`, which adds to it. Of the
    pipeline's rules, a pin past the shelf's `k` is left out, and `max_twins` binds only shelves for
    users. A shelf with the model `repeat` has no fallback and no new items unless it sets them. On
    a shelf for a column, `max_per` skips a column that the list's value decides."""
    k: int | None = Field(None, ge=1, le=limits.MAX_K, strict=True)
    """The length of its lists, if not the pipeline's."""
    guarantees: Guarantees = Guarantees()
    """What the shelf's lists must hold together. The pipeline's guarantees are for the main list
    alone, since a shelf such as "buy again" could never keep them."""

    @property
    def column(self) -> str | None:
        """The column of the items or the users for each of whose values it has a list, if any."""
        return None if self.for_ in (USER, ITEM) else self.for_

    @property
    def key_column(self) -> str:
        """The published column that says whose list a row is part of, such as `for_item`."""
        if self.for_ == USER:
            return USER
        return "for_" + ("_".join(re.findall(r"[a-z0-9]+", self.for_.lower()))[:50] or "value")

    def recipe(self, main: Recipe) -> Recipe:
        """Returns the pipeline's recipe with the shelf's changes.

        Raises:
            ValueError: The changes do not fit the recipe, or its model cannot make such lists.
        """
        model, k = self.model or self._default_model(main.model), self.k or main.k
        chain = main.rerank if self.rerank is None else self.rerank
        rules = self._rules(main.rules, model, k)
        recipe = main.but(model=model, rerank=chain, k=k, rules=rules, guarantees=self.guarantees)
        check_lists_for(recipe, self.for_)
        return recipe

    def stated_rules(self, main: Recipe) -> Rules:
        """Returns the rules to check and warn of under this shelf's own keys.

        Those that it takes over are warned of once, for the main list. But its own pins are subject
        to the caps that it takes over, so those come along.
        """
        if not self.rules.pin:
            return self.rules
        rules = self.recipe(main).rules
        return self.rules.model_copy(
            update={"max_per": rules.max_per, "max_twins": rules.max_twins}
        )

    def _default_model(self, main: Model) -> Model:
        if self.for_ == USER or (self.for_ == ITEM and main.finds_similar_items):
            return main
        return Model.parse({"type": "trending" if self.column else "als"})

    def _rules(self, main: Rules, model: Model, k: int) -> Rules:
        rules: dict[str, Any] = dict(main)
        rules["pin"] = tuple(pin for pin in main.pin if pin.rank <= k)
        rules["new_items"] = min(main.new_items, k)
        if self.for_ != USER:
            # Similar items and a category's best sellers are meant to be alike.
            rules["max_twins"] = None
        if model.offers_only_repeats:
            # What the user has never had is out of place under "buy again".
            rules |= {"fallback": "none", "new_items": 0}
        rules |= {key: getattr(self.rules, key) for key in self.rules.model_fields_set}
        # No shelf can bring back what the pipeline blocks.
        rules["block"] = (*main.block, *self.rules.block)
        # An item counts as having seen itself, which keeps it off its own list.
        rules["repeats"] &= self.for_ == USER
        return Rules(**rules)

    @field_validator("for_")
    @classmethod
    def _has_one_spelling(cls, name: str) -> str:
        plain = name.strip().lower()
        return plain if plain in (USER, ITEM) else name

    @field_serializer("rules")
    def _only_the_stated_keys(self, rules: Rules) -> dict[str, Any]:
        """A default that was written out would replace the pipeline's rule when it is read back."""
        return rules.model_dump(mode="json", include=rules.model_fields_set)


class MainShelf(Shelf):
    """The main list: a shelf for users, whose recipe is the pipeline's own."""

    def recipe(self, main: Recipe) -> Recipe:
        return main.but()

    def stated_rules(self, main: Recipe) -> Rules:
        return main.rules


def with_main(shelves: Mapping[str, Shelf]) -> dict[str, Shelf]:
    """Returns all of a pipeline's shelves by name: the main list under `MAIN`, then `shelves`."""
    return {MAIN: MainShelf(), **shelves}


def rules_section(name: str) -> str:
    """Returns the key in the pipeline file under which the shelf of that name has its rules."""
    return "rules" if name == MAIN else f"shelves.{name}.rules"


def guarantees_section(name: str) -> str:
    """Returns the same for the shelf's guarantees."""
    return "guarantees" if name == MAIN else f"shelves.{name}.guarantees"


def check_lists_for(recipe: Recipe, for_: str) -> None:
    """Raises ValueError if the recipe's models cannot make lists for users, items or a column."""
    if for_ == USER:
        for model in recipe.models():
            if USER not in model.lists_for:
                raise ValueError(
                    f"the model {model.type} makes lists for items, so it needs a shelf with "
                    "for: item"
                )
        return
    _require_model_for(recipe.model, ITEM if for_ == ITEM else "value", for_)
    # A re-ranker's model may have no opinion of a value's row, but it must not need users.
    for model in recipe.top_level_models()[1:]:
        _require_model_for(model, ITEM, for_)


def _require_model_for(model: Model, rows: str, for_: str) -> None:
    if rows not in model.lists_for:
        able = built_in_types(lambda model_class: rows in model_class.lists_for)
        raise ValueError(f"{model.type} cannot make lists for: {for_}; {', '.join(able)} can")


def _is_a_shelf_name(name: str) -> str:
    # In PostgreSQL it ends the name of the shelf's table, as `_visitors` ends that of the visitors.
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,29}", name) or name.endswith("visitors"):
        raise ValueError("name a shelf in up to 30 small letters, digits or _, and not `visitors`")
    return name


ShelfName = Annotated[str, AfterValidator(_is_a_shelf_name)]
