"""When and how Airflow runs a pipeline."""

import datetime as dt
import re
from pathlib import Path

from pydantic import Field, JsonValue, field_validator

from evenhand.settings import Settings

_SECRET_NAME = re.compile(
    r"(?i)secret|passw|pwd|token|credential|authori[sz]|key$|webhook|ur[il]s?$"
)
_SECRET_ADDRESS = re.compile(
    r"(?i)://[^\s/]*@|://\S*(hooks?[./]|[?&]\w*(token|key|sig|secret)\w*=)"
)
_LOOKUP = re.compile(r"\{\{\s*(conn|var)\b.*\}\}")


class Notifier(Settings):
    """An Airflow notifier, as `module:Class`, and the arguments to make it with."""

    type: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("type")
    @classmethod
    def _names_a_class(cls, name: str) -> str:
        if not re.fullmatch(r"\w+(\.\w+)*[:.]\w+", name):
            raise ValueError("name the notifier's class as module:Class")
        return name

    @field_validator("arguments")
    @classmethod
    def _holds_no_secret(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Refuses secrets, since a pipeline's settings are copied into its versions and MLflow."""
        for name, value in arguments.items():
            if _is_secret(name, value):
                raise ValueError(f"{name} holds a secret: keep it in an Airflow connection")
        return arguments


def _is_secret(name: str, value: JsonValue) -> bool:
    if isinstance(value, dict):
        return any(_is_secret(key, inner) for key, inner in value.items())
    if isinstance(value, list):
        return any(_is_secret(name, inner) for inner in value)
    if value is None or isinstance(value, bool) or name.endswith("conn_id"):
        return False
    by_name = _SECRET_NAME.search(name) and not _LOOKUP.search(str(value))
    return bool(by_name or _SECRET_ADDRESS.search(str(value)))


class Schedule(Settings):
    cron: str | None = "0 2 * * *"
    start_date: dt.date | None = None
    retries: int = Field(2, ge=0, le=100)
    retry_delay_minutes: float = Field(5, ge=0, le=1_440)
    timeout_minutes: float = Field(240, gt=0, le=10_080)
    parallel_days: int = Field(1, ge=1, le=100)
    pool: str = "default_pool"
    spark_connection: str = "spark_default"
    source_connection: str | None = None
    delivery_connection: str | None = None
    on_failure: Notifier | None = None
    on_refusal: Notifier | None = None

    @field_validator("cron")
    @classmethod
    def _fires_at_most_daily(cls, cron: str | None) -> str | None:
        if cron is None:
            return None
        from croniter import croniter

        try:
            minutes, hours, _, _, _ = croniter.expand(cron)[0]
            croniter(cron).get_next()
        except ValueError:
            raise ValueError(f"{cron!r} is not a cron schedule such as '0 2 * * *'") from None
        if len(minutes + hours) > 2 or "*" in minutes + hours:
            raise ValueError("a run covers whole days, so name one minute and one hour")
        return cron


def pipeline_files(folder: Path) -> list[Path]:
    files = [*folder.glob("*.yaml"), *folder.glob("*.yml")]
    return sorted(file for file in files if not file.name.startswith("."))
