"""What can be told of a table from its name alone, before Spark starts."""

from collections.abc import Mapping
from typing import Any

from evenhand.ingest.readers.files import table_format_at
from evenhand.ingest.settings import Origin
from evenhand.ingest.sources import jdbc
from evenhand.spark.installation import site_defaults
from evenhand.spark.versions import Library
from evenhand.storage import Location


def origin_settings(argument: str) -> dict[str, Any]:
    """The settings that a command's argument stands for: a path, `table:NAME` or `jdbc:NAME`."""
    kind, _, name = argument.partition(":")
    if kind in ("table", "jdbc") and not name.startswith("//"):
        return {"table": name, "format": "jdbc" if kind == "jdbc" else None}
    return {"path": argument, "format": table_format_at(argument)}


def libraries_of(origin: Origin, conf: Mapping[str, object]) -> set[Library]:
    """What Spark needs to read it. `conf` are the pipeline's own settings for Spark."""
    if not origin.is_table:
        return set()
    if origin.is_jdbc:
        # Its address may reach only the job that reads it, so the kind is told by the driver.
        return {"postgresql"} if jdbc.POSTGRESQL in (origin.driver or jdbc.POSTGRESQL) else set()
    settings = site_defaults() | dict(conf)
    catalogues = [f"{v}" for key, v in settings.items() if key.startswith("spark.sql.catalog.")]
    said = " ".join([origin.format or "", *(catalogues if origin.table else ())])
    signs: dict[Library, bool] = {
        "delta": origin.format == "delta" or ".delta." in said,
        "iceberg": origin.format == "iceberg" or ".iceberg." in said,
        "s3": Location.of(origin.path).is_on_s3 if origin.path else "s3a://" in said,
    }
    return {library for library, is_needed in signs.items() if is_needed}
