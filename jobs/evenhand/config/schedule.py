"""The section `schedule`: when and how Airflow runs a pipeline."""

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
    """An Airflow notifier. It is called once for each task that has failed its last try."""

    type: str
    """Any installed subclass of Airflow's `BaseNotifier`, as `module:Class`."""
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """The class's own arguments. Its templates get `pipeline` and `cause` beside Airflow's usual
    names. What looks like a password, a token or a webhook address is refused, unless it is a
    look-up such as `{{ conn.chat.password }}`."""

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


class ScheduleSettings(Settings):
    """When and how Airflow runs the pipeline. A scheduled run covers the day before it fires."""

    cron: str | None = "0 2 * * *"
    """In the pipeline's `timezone`, at most once a day. With `null`, only triggers and backfills
    run."""
    start_date: dt.date | None = None
    """The first day that the schedule covers. Triggers and backfills may go further back."""
    retries: int = Field(2, ge=0, le=100)
    """How often each task is tried again."""
    retry_delay_minutes: float = Field(5, ge=0, le=1_440)
    """The wait before each of those tries."""
    timeout_minutes: float = Field(240, gt=0, le=10_080)
    """The time limit of each try of a task."""
    parallel_days: int = Field(1, ge=1, le=100)
    """How many runs may be in the same task at once, backfills included."""
    pool: str = "default_pool"
    """The Airflow pool of the Spark tasks. It must exist."""
    spark_connection: str = "spark_default"
    """The Airflow connection whose host is Spark's master, unless `spark.master` is set. Its extras
    `queue`, `namespace`, `principal` and `keytab` are passed on."""
    source_connection: str | None = None
    """The connection of a database that is read, in place of `source.url_env`. Its host may be a
    whole JDBC URL. If that has `;` between its settings, the login and password can hold none."""
    delivery_connection: str | None = None
    """The connection of a PostgreSQL or Redis target, in place of `delivery.url_env`. Only the
    tasks that need a connection get it, through their environment."""
    on_failure: Notifier | None = None
    """Tells somebody that a run has failed, in every DAG but `.trial` and `.compare`."""
    on_refusal: Notifier | None = None
    """Tells somebody that the gate has refused a day. It defaults to `on_failure`."""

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
    """Returns the YAML files of a folder, without hidden ones."""
    files = [*folder.glob("*.yaml"), *folder.glob("*.yml")]
    return sorted(file for file in files if not file.name.startswith("."))
