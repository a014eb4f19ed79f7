"""What is known of an `Origin` before Spark starts: how a command names it, and its jars."""

from collections.abc import Mapping
from typing import Any

from evenhand.ingest.readers.files import table_format_at
from evenhand.ingest.settings import Origin
from evenhand.ingest.sources import jdbc
from evenhand.settings import validated
from evenhand.spark.installation import Library, site_defaults
from evenhand.storage import Location


def origin_settings(argument: str) -> dict[str, Any]:
    """Returns the settings that a command's argument means: a path, `table:NAME` or `jdbc:NAME`."""
    kind, _, name = argument.partition(":")
    if kind in ("table", "jdbc") and not name.startswith("//"):
        return {"table": name, "format": "jdbc" if kind == "jdbc" else None}
    validated(Origin, {"path": argument}, "The command")
    return {"path": argument, "format": table_format_at(argument)}


def libraries_of(origin: Origin, conf: Mapping[str, object]) -> set[Library]:
    """Returns the libraries that Spark needs to read it. `conf` is the pipeline's `spark.conf`."""
    if not origin.is_table:
        return set()
    if origin.is_jdbc:
        # Its address may reach only the job that reads it, so the driver tells which it is.
        return {"postgresql"} if jdbc.POSTGRESQL in (origin.driver or jdbc.POSTGRESQL) else set()
    settings = site_defaults() | dict(conf)
    catalogs = [str(settings[key]) for key in settings if key.startswith("spark.sql.catalog.")]
    hints = " ".join([origin.format or "", *(catalogs if origin.table else ())])
    needs: dict[Library, bool] = {
        "delta": origin.format == "delta" or ".delta." in hints,
        "iceberg": origin.format == "iceberg" or ".iceberg." in hints,
        "s3": Location.of(origin.path).is_on_s3 if origin.path else "s3a://" in hints,
    }
    return {library for library, is_needed in needs.items() if is_needed}
