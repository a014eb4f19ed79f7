"""The base classes of a pipeline file's sections: checking them, and writing them out."""

import difflib
import hashlib
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, LiteralString, Self, TypeVar, get_args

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
from pydantic_core import (
    CoreSchema,
    ErrorDetails,
    PydanticCustomError,
    core_schema,
    to_jsonable_python,
)

from evenhand import own_code
from evenhand.errors import InputError


def _is_a_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("name the environment variable that holds the address")
    return name


Share = Annotated[float, Field(gt=0, lt=1)]
# An address may hold a password, so a pipeline file only names the variable that has it.
EnvVarName = Annotated[str, AfterValidator(_is_a_variable)]


class Settings(BaseModel):
    """A section of a pipeline file. It is immutable, and refuses unknown keys.

    The docstrings of a section and of its fields become docs/reference/configuration.md.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
        hide_input_in_errors=True,
    )

    @property
    def always_stated(self) -> tuple[str, ...]:
        """The keys that descriptions of these settings show even at their defaults."""
        return ()


S = TypeVar("S", bound=Settings)


class Component(Settings):
    """A model, a re-ranker or a target: `type` picks the class, and the other keys are its fields.

    The class holds both its settings and the code that uses them.
    """

    # The class of each built-in type, as `module:Name`. It is imported only when it is named.
    built_in: ClassVar[Mapping[str, str]]
    # What it does, in plain words, for the readers of the report.
    explanation: ClassVar[str] = ""

    type: str

    @classmethod
    def built_in_classes(cls) -> Iterator[Any]:
        """Imports every built-in class of this kind."""
        return map(resolve_name, cls.built_in.values())

    @classmethod
    def parse(cls, section: Any) -> Self:
        """Returns the component that a section such as `{type: als, factors: 64}` describes."""
        if isinstance(section, cls):
            return section
        if not isinstance(section, Mapping):
            raise PydanticCustomError("dict_type", "it should be a section")
        if "type" not in section:
            raise PydanticCustomError("no_type", "type is missing")
        component_class = cls._class_named(section["type"])
        with own_code.locating_errors(component_class):
            try:
                component: Self = component_class.model_validate(dict(section))
                return component
            except ValidationError as error:
                # A wrong setting is the pipeline file's fault, and not that of the class.
                invalid = error
        raise invalid

    @classmethod
    def _class_named(cls, type_: Any) -> Any:
        name = str(type_)
        if name in cls.built_in:
            return resolve_name(cls.built_in[name])
        if own_code.CLASS_NAME_PATTERN.fullmatch(name):
            loaded: Any = own_code.load_class(name, cls)
            if not loaded.model_fields["type"].is_required():
                raise own_code.error_about(
                    loaded, "it must not set `type`, or extend a built-in type"
                )
            return loaded
        known = ", ".join(map(repr, cls.built_in)) + ", or your own class as module:Name"
        message: LiteralString = "type is {name}, but must be one of {known}"
        raise PydanticCustomError("unknown_type", message, {"name": repr(type_), "known": known})

    @property
    def always_stated(self) -> tuple[str, ...]:
        return ("type",)

    @property
    def is_own_code(self) -> bool:
        """Whether a user wrote the class."""
        return not type(self).__module__.startswith("evenhand.")

    @property
    def short_name(self) -> str:
        """The type, or for a user's class its name in a form that can label a column."""
        return to_snake(type(self).__name__) if self.is_own_code else self.type

    @property
    def key(self) -> str:
        """A cache key, which components share exactly if their settings are equal."""
        digest = hashlib.sha256(self.model_dump_json().encode()).hexdigest()
        return f"{self.short_name}_{digest[:8]}"

    @model_validator(mode="before")
    @classmethod
    def _fill_in_type(cls, section: Any) -> Any:
        """Fills in `type` for a user's class that is made in Python, as in `MyModel()`."""
        if isinstance(section, dict) and cls.model_fields["type"].is_required():
            return {"type": f"{cls.__module__}:{cls.__name__}"} | section
        return section


class ByType:
    """Marks a field that takes any subclass of its component, as the `type` in it says."""

    def __get_pydantic_core_schema__(self, base: Any, _: GetCoreSchemaHandler) -> CoreSchema:
        as_its_subclass = core_schema.simple_ser_schema("any")
        return core_schema.no_info_plain_validator_function(
            base.parse, serialization=as_its_subclass
        )


def validated(kind: type[S], document: Any, origin: str) -> S:
    """Returns a document as settings of this kind, or raises its first fault as an InputError.

    The message starts with `origin`, such as the file's name.
    """
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        # A misspelt key also makes the right one look missing, so it is reported first.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{origin}: {_explain(first, document, kind)}.") from None


def _explain(problem: ErrorDetails, document: Any, kind: type[Settings]) -> str:
    """Puts one of Pydantic's errors in the terms of a pipeline file."""
    parts = [str(part) for part in problem["loc"] if part != "[key]"]
    key, value = ".".join(parts), problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            hint = _hint_for_own_class(problem, document) or _hint(parts, kind)
            return f"{key} is not a setting{hint}"
        case _ if value is None and key:
            return f"{key} is empty; give it a value, or remove it"
        case "string_type" if isinstance(value, int | float):
            return f"{key} must be text, so put it in quotes"
        case "missing":
            return f"{key} is missing"
        case "no_type" | "unknown_type":
            return f"{key}.{problem['msg']}"
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"{key} must be a section of `key: value` settings"
        case "tuple_type" | "list_type":
            return f"{key} must be a list, such as [] or [a, b]"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key}: {message}" if key else message


def _hint_for_own_class(problem: ErrorDetails, document: Any) -> str:
    """Lists the settings of a user's class, if the unknown key was meant for one."""
    section = document
    with suppress(LookupError, TypeError, AttributeError):
        for part in problem["loc"][:-1]:
            section = section[part]
        if own_code.CLASS_NAME_PATTERN.fullmatch(section["type"]):
            kind: Any = own_code.load_class(section["type"], Component)
            names = (field.alias or name for name, field in kind.model_fields.items())
            return f" of {section['type']}, which has {', '.join(names)}"
    return ""


def _hint(parts: list[str], kind: type[Settings]) -> str:
    """Suggests the section that an unknown key belongs in, or a similar name in its own section."""
    section, name = tuple(part for part in parts[:-1] if not part.isdigit()), parts[-1]
    if section[:1] == ("shelves",):
        # The shelf's own name is no key of any section.
        section = section[:1] + section[2:]
    keys = sorted(set(_keys(kind, ())), key=lambda key: (len(key), key))
    siblings = [key[-1] for key in keys if key[:-1] == section]
    if name in siblings:
        return " of that type"
    matches = [key for key in keys if key[-1] == name]
    if matches := [key for key in matches if len(key) == len(matches[0])]:
        places = (
            f"under {'.'.join(key[:-1])}" if key[:-1] else "at the top level" for key in matches
        )
        return f" (it goes {' or '.join(places)})"
    close = difflib.get_close_matches(name.lower(), siblings, n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def _keys(annotation: Any, within: tuple[type, ...]) -> Iterator[tuple[str, ...]]:
    """Every key under a type. `within` ends the descent where a model holds further models."""
    for argument in get_args(annotation):
        yield from _keys(argument, within)
    if annotation in Component.__subclasses__() and annotation not in within:
        for built_in in annotation.built_in_classes():
            yield from _keys(built_in, (*within, annotation))
    elif isinstance(annotation, type(Settings)) and annotation not in within:
        for name, field in annotation.model_fields.items():
            key = field.alias or name
            yield (key,)
            yield from ((key, *inner) for inner in _keys(field.annotation, (*within, annotation)))


def non_default_settings(settings: Settings, always: Collection[str] = ()) -> dict[str, Any]:
    """Returns the settings that a pipeline file would have to state, under their keys there.

    Those are the settings that are not at their defaults, and the keys in `always`.
    """
    always = {*always, *settings.always_stated}
    return {
        key: getattr(settings, name)
        for name, field in type(settings).model_fields.items()
        if (key := field.alias or name) in always or getattr(settings, name) != field.default
    }


def describe(component: Component, omit: str = "") -> str:
    """Returns a model or re-ranker in a few words, such as "eqnet(signal=pagerank, lambda=5)"."""

    def show(value: Any) -> str:
        match value:
            case Component():
                return describe(value)
            case tuple([Settings(), *_]):
                return " + ".join(map(str, value))
        return f"{value:g}" if isinstance(value, float) else str(value)

    settings = non_default_settings(component).items()
    shown = [f"{key}={show(value)}" for key, value in settings if key not in ("type", omit)]
    return component.type + (f"({', '.join(shown)})" if shown else "")


def as_yaml_lines(settings: Settings, always: Collection[str] = ()) -> str:
    """Returns the `stated` settings as YAML, with a line for each key or each entry of a list."""
    lines = []
    for key, value in non_default_settings(settings, always).items():
        if isinstance(value, tuple) and value:
            lines += [f"{key}:", *(f"  - {as_one_line(entry)}" for entry in value)]
        else:
            lines.append(f"{key}: {as_one_line(value)}")
    return "\n".join(lines)


def as_one_line(value: Any) -> str:
    """Returns a setting's value as one line of YAML."""
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": math.inf}
    return str(yaml.safe_dump([_plain(value)], default_flow_style=True, **options)).strip()[1:-1]


def _plain(value: Any) -> Any:
    match value:
        case Settings():
            return {key: _plain(setting) for key, setting in non_default_settings(value).items()}
        case tuple():
            return list(map(_plain, value))
        case float() if value.is_integer():
            return int(value)
    return to_jsonable_python(value)
