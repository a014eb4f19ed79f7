"""What models and re-rankers share: a `type` picks a class, and the other keys are its fields."""

import hashlib
from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any, ClassVar, LiteralString, Self

from pydantic import GetCoreSchemaHandler, ValidationError, model_validator
from pydantic.alias_generators import to_snake
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from evenhand import own_code
from evenhand.config.base import Settings


class Component(Settings):
    """A class that holds both its settings and the code that uses them."""

    # Where each built-in type is. Its file is imported only when a pipeline names it.
    built_in: ClassVar[Mapping[str, str]]
    takes_own_code: ClassVar[bool] = True
    # What it does, in plain words, for the readers of the report.
    explanation: ClassVar[str] = ""

    type: str

    @classmethod
    def built_in_classes(cls) -> Iterator[Any]:
        return map(resolve_name, cls.built_in.values())

    @classmethod
    def parse(cls, given: Any) -> Self:
        """The component that a section such as `{type: als, factors: 64}` describes."""
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            raise PydanticCustomError("dict_type", "it should be a section")
        if "type" not in given:
            raise PydanticCustomError("no_type", "type is missing")
        name = str(given["type"])
        kind: Any
        if name in cls.built_in:
            kind = resolve_name(cls.built_in[name])
        elif cls.takes_own_code and own_code.NAME.fullmatch(name):
            kind = own_code.load_class(name, cls)
            if not kind.model_fields["type"].is_required():
                raise own_code.complaint(kind, "it must not set `type`, or extend a built-in type")
        else:
            known = ", ".join(map(repr, cls.built_in))
            known += ", or your own class as module:Name" if cls.takes_own_code else ""
            context = {"name": repr(given["type"]), "known": known}
            message: LiteralString = "type is {name}, but must be one of {known}"
            raise PydanticCustomError("unknown_type", message, context)
        with own_code.blaming(kind):
            try:
                component: Self = kind.model_validate(dict(given))
                return component
            except ValidationError as error:
                invalid = error
        raise invalid

    @property
    def is_own_code(self) -> bool:
        return not type(self).__module__.startswith("evenhand.")

    @property
    def short_name(self) -> str:
        """The type, or for a user's class its name in a form that can label a column."""
        return to_snake(type(self).__name__) if self.is_own_code else self.type

    @property
    def key(self) -> str:
        """A name that components with equal settings share, and no others have."""
        return (
            f"{self.short_name}_{hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:8]}"
        )

    @model_validator(mode="before")
    @classmethod
    def _knows_its_type(cls, given: Any) -> Any:
        """Fills in `type` for a user's class that is made in Python, as in `MyModel()`."""
        if isinstance(given, dict) and cls.model_fields["type"].is_required():
            return {"type": f"{cls.__module__}:{cls.__name__}"} | given
        return given


class ByType:
    """Marks a field that takes any subclass of its component, as the `type` in it says."""

    def __get_pydantic_core_schema__(self, base: Any, _: GetCoreSchemaHandler) -> CoreSchema:
        as_its_own_class = core_schema.simple_ser_schema("any")
        return core_schema.no_info_plain_validator_function(
            base.parse, serialization=as_its_own_class
        )
