"""Shelves: named recipes beside a pipeline's main list, for users, items or a column's values."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_serializer, field_validator

from evenhand import limits
from evenhand.models.base import AnyModel, Model
from evenhand.recommend.recipe import Recipe
from evenhand.recommend.rerankers.chain import AnyChain
from evenhand.recommend.rules.settings import Rules
from evenhand.settings import Settings

USER, ITEM = "user", "item"
TOGETHER = "together"
ONLY_FOR_ITEMS = "the model together makes lists for items, so it needs a shelf with for: item"
# On a shelf for items, these give the items whose factors point the same way.
FACTOR_MODELS = ("als", "svd", "puresvd", "bpr")
IMPERSONAL_MODELS = ("trending", "popular", "random")
ITEM_MODELS = (*FACTOR_MODELS, TOGETHER, "item_knn", "ease", "sequence", *IMPERSONAL_MODELS)


def _is_a_shelf_name(name: str) -> str:
    # In PostgreSQL it ends the name of the shelf's table, as `_visitors` ends that of the visitors.
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,29}", name) or name.endswith("visitors"):
        raise ValueError("name a shelf in up to 30 small letters, digits or _, and not `visitors`")
    return name


ShelfName = Annotated[str, AfterValidator(_is_a_shelf_name)]


class Shelf(Settings):
    """What a shelf has a list for, and how its recipe differs from that of the main list."""

    # `user`, `item`, or a column of the items file.
    for_: str = Field(USER, alias="for", min_length=1)
    model: AnyModel | None = None
    rerank: AnyChain | None = None
    # Only the keys that are given count.
    rules: Rules = Rules()
    k: int | None = Field(None, ge=1, le=limits.MAX_K, strict=True)

    @property
    def column(self) -> str | None:
        """The column of the items file for each of whose values it has a list, if there is one."""
        return None if self.for_ in (USER, ITEM) else self.for_

    @property
    def key_column(self) -> str:
        """The published column that says whose list a row is part of, such as `for_item`."""
        if self.for_ == USER:
            return USER
        return "for_" + ("_".join(re.findall(r"[a-z0-9]+", self.for_.lower()))[:50] or "value")

    def recipe(self, main: Recipe) -> Recipe:
        """The main recipe with the shelf's changes. Raises ValueError if they do not fit it."""
        model, k = self.model or self._usual_model(main.model), self.k or main.k
        chain = main.rerank if self.rerank is None else self.rerank
        recipe = main.but(model=model, rerank=chain, k=k, rules=self._rules(main.rules, model, k))
        if self.for_ != USER:
            _check_model(model, IMPERSONAL_MODELS if self.column else ITEM_MODELS, self.for_)
            for other in recipe.top_level_models()[1:]:
                _check_model(other, ITEM_MODELS, self.for_)
        return recipe

    def _usual_model(self, main: Model) -> Model:
        if self.for_ == USER or (self.for_ == ITEM and main.type in FACTOR_MODELS):
            return main
        return Model.parse({"type": "trending" if self.column else "als"})

    def _rules(self, main: Rules, model: Model, k: int) -> Rules:
        rules: dict[str, Any] = dict(main)
        rules["pin"] = tuple(pin for pin in main.pin if pin.rank <= k)
        rules["new_items"] = min(main.new_items, k)
        if self.for_ != USER:
            # Similar items and a category's best sellers are meant to be alike.
            rules["max_twins"] = None
        if model.type == "repeat":
            # What the user has never had is out of place under "buy again".
            rules |= {"fallback": "none", "new_items": 0}
        rules |= {name: getattr(self.rules, name) for name in self.rules.model_fields_set}
        # No shelf can bring back what the pipeline blocks, and no item is on its own list.
        rules["block"] = (*main.block, *self.rules.block)
        rules["repeats"] &= self.for_ == USER
        return Rules(**rules)

    @field_validator("for_")
    @classmethod
    def _has_one_spelling(cls, name: str) -> str:
        plain = name.strip().lower()
        return plain if plain in (USER, ITEM) else name

    @field_serializer("rules")
    def _only_what_was_given(self, rules: Rules) -> dict[str, Any]:
        return rules.model_dump(mode="json", include=rules.model_fields_set)


def _check_model(model: Model, able: tuple[str, ...], for_: str) -> None:
    if not (model.is_own_code or model.type in able):
        raise ValueError(f"{model.type} cannot make lists for: {for_}; {', '.join(able)} can")


# Among the names of shelves, this stands for the main list.
MAIN = ""
