"""What every section of a pipeline file has in common.

What models and re-rankers share: a `type` picks a class, and the other keys are its fields.

Settings as people write them: only what is not at its default.
"""

import hashlib
import math
import re
from collections.abc import Collection, Iterator, Mapping
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, LiteralString, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_snake
from pydantic_core import CoreSchema, PydanticCustomError, core_schema, to_jsonable_python

from evenhand import own_code
from evenhand.recommend.rerankers.base import Reranker

Share = Annotated[float, Field(gt=0, lt=1)]


def _is_a_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("name the environment variable that holds the address")
    return name


# An address may hold a password, so a pipeline file only names the variable that has it.
Variable = Annotated[str, AfterValidator(_is_a_variable)]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
        hide_input_in_errors=True,
    )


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


def stated(settings: Settings, always: Collection[str] = ()) -> dict[str, Any]:
    """The settings that a pipeline file would have to state, under their keys there."""
    unchosen = None
    if isinstance(settings, Component):
        always = ["type"]
    if isinstance(settings, Reranker):
        always = [*always, *settings.in_title, settings.strength_name]
        unchosen = settings.strength_name if settings.has_budget() else None
    return {
        key: getattr(settings, name)
        for name, field in type(settings).model_fields.items()
        if (key := field.alias or name) != unchosen
        if key in always or getattr(settings, name) != field.default
    }


def describe(component: Component, omit: str = "") -> str:
    """A model or re-ranker in a few words, such as "eqnet(signal=pagerank, lambda=5)"."""

    def show(value: Any) -> str:
        match value:
            case Component():
                return describe(value)
            case tuple([Settings(), *_]):
                return " + ".join(map(str, value))
        return f"{value:g}" if isinstance(value, float) else str(value)

    settings = stated(component).items()
    shown = [f"{key}={show(value)}" for key, value in settings if key not in ("type", omit)]
    return component.type + (f"({', '.join(shown)})" if shown else "")


def as_lines(settings: Settings, always: Collection[str] = ()) -> str:
    """YAML with a line for each key, or for each entry of a key that is a list."""
    lines = []
    for key, value in stated(settings, always).items():
        if isinstance(value, tuple) and value:
            lines += [f"{key}:", *(f"  - {_one_line(entry)}" for entry in value)]
        else:
            lines.append(f"{key}: {_one_line(value)}")
    return "\n".join(lines)


def _one_line(value: Any) -> str:
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": math.inf}
    return str(yaml.safe_dump([_plain(value)], default_flow_style=True, **options)).strip()[1:-1]


def _plain(value: Any) -> Any:
    match value:
        case Settings():
            return {key: _plain(own) for key, own in stated(value).items()}
        case tuple():
            return list(map(_plain, value))
        case float() if value.is_integer():
            return int(value)
    return to_jsonable_python(value)
