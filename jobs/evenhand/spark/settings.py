import re
from typing import Any

from pydantic import Field, field_validator

from evenhand.settings import Settings


class SparkSettings(Settings):
    master: str | None = None
    partitions: int | None = Field(None, ge=1, le=100_000)
    conf: dict[str, str | int | float | bool] = Field(default_factory=dict)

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
