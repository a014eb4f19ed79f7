"""Where rows come from: files, with the way that they are written, or a table."""

import codecs
import re
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, field_validator, model_validator

from evenhand.config.base import Settings, Variable

Format = Literal["csv", "parquet", "jsonl", "json", "movielens", "netflix"]
TableFormat = Literal["delta", "iceberg", "jdbc"]
JDBC_VARIABLE = "EVENHAND_JDBC_URL"


def _holds_no_password(path: str) -> str:
    if re.match(r"\w+://[^/@:]*:[^@]*@", path):
        raise ValueError(
            "give credentials in the environment, since the address is stored and shown"
        )
    return path


Address = Annotated[str, Field(min_length=1), AfterValidator(_holds_no_password)]


class Dialect(Settings):
    """How a file is written. What is unset is worked out for each file, except the encoding."""

    format: Literal[Format, TableFormat] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    header: tuple[str, ...] | None = Field(None, min_length=1)

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"{name!r} is not an encoding such as utf-8 or cp1252") from None
        return name and codecs.lookup(name).name

    @field_validator("delimiter")
    @classmethod
    def _is_one_character(cls, text: str | None) -> str | None:
        if text in ("tab", r"\t"):
            return "\t"
        if text in (None, "::") or (
            text and len(text) == 1 and text < "\x7f" and text not in '"\r\n'
        ):
            return text
        raise ValueError("write one ASCII character such as ';', or tab")


class Origin(Dialect):
    """Files or a table at a `path`, or else a `table` in a catalogue or a database."""

    path: Address | None = None
    table: str | None = None
    # For `format: jdbc`: the variable that holds the database's address, and the driver's class.
    url_env: Variable | None = None
    driver: str | None = None

    @property
    def address(self) -> str:
        """The path or the table's name."""
        return str(self.path or self.table)

    @property
    def is_table(self) -> bool:
        return bool(self.table) or self.format in get_args(TableFormat)

    @property
    def is_jdbc(self) -> bool:
        return self.format == "jdbc"

    @property
    def url_variable(self) -> str:
        return self.url_env or JDBC_VARIABLE

    @field_validator("table")
    @classmethod
    def _is_a_name(cls, table: str | None) -> str | None:
        # Each part is quoted in queries, so none may hold a quotation mark.
        part = r"[^\x00-\x1f\"`\\.:/@]+"
        if table is not None and not re.fullmatch(rf"{part}(\.{part})*", table):
            raise ValueError("write a table's name, such as shop.events, without quotation marks")
        return table

    @model_validator(mode="after")
    def _is_one_place(self) -> Self:
        if bool(self.path) == bool(self.table):
            raise ValueError("give a path or a table" + (", not both" if self.path else ""))
        if self.is_jdbc and self.path:
            raise ValueError(f"jdbc takes a table, and its address from {self.url_variable}")
        if self.table and self.format in get_args(Format):
            raise ValueError(f"format {self.format} is for files, so give a path")
        if (self.url_env or self.driver) and not self.is_jdbc:
            raise ValueError("url_env and driver need format: jdbc")
        return self
