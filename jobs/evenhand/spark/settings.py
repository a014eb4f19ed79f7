"""The section `spark` of a pipeline file. `conf.py` turns it into Spark's own settings."""

import re
from typing import Any

from pydantic import Field, field_validator

from evenhand.settings import Settings


class SparkSettings(Settings):
    """Where Spark runs, and with which settings. By default it runs on this machine."""

    master: str | None = None
    """Spark's master, such as `local[4]`, `yarn` or `spark://host:7077`. If it is unset, a command
    uses `EVENHAND_SPARK_MASTER` or else `local[*]`, and Airflow uses its Spark connection."""
    partitions: int | None = Field(None, ge=1, le=100_000)
    """The number of shuffle partitions. If it is unset, it is the smallest multiple of the cores
    that leaves each at most 5 million events. It does not change results."""
    conf: dict[str, str | int | float | bool] = Field(default_factory=dict)
    """Spark settings, such as `{spark.executor.memory: 8g}`. They win over Evenhand's defaults and
    `spark-defaults.conf`, except for six `spark.sql` settings on which results depend: the time
    zone, ANSI mode, the time parser's policy, Spark's and Parquet's timestamp types, and Arrow's
    large types. Secrets are refused, since they would show on the JVM's command line. The
    driver's heap defaults to a quarter of the memory of its machine or container, and at least
    1 GB."""

    @field_validator("master")
    @classmethod
    def _is_a_master(cls, master: str | None) -> str | None:
        local = r"local(\[(\*|[1-9]\d*)(\s*,\s*\d+)?\])?"
        if master and not re.fullmatch(rf"{local}|local-cluster\[.+\]|yarn|\w+://.+", master):
            raise ValueError(f"{master!r} is not a master such as local[4] or spark://host:7077")
        return master

    @field_validator("conf")
    @classmethod
    def _holds_no_secret(cls, conf: dict[str, Any]) -> dict[str, Any]:
        """Refuses secrets: Spark puts its settings on a command line, which anyone can read."""
        for key in conf:
            if re.search(r"(?i)secret|passw|token|(access|account|api).?key|credentials?$", key):
                raise ValueError(f"{key} is a secret: use the environment or spark-defaults.conf")
        return conf
