"""What every stage reports about its work."""

from typing import Any

from pydantic import BaseModel, Field

Metrics = dict[str, float]


class Note(BaseModel):
    """A stage's figures and warnings. A stage that has more to tell returns a subclass."""

    counts: dict[str, int] = Field(default_factory=dict)
    # By label, in this order: popular, trending, base, each step (such as 1_eqnet), final.
    metrics: dict[str, Metrics] = Field(default_factory=dict)
    seconds: dict[str, float] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)

    @property
    def details(self) -> dict[str, Any]:
        """The subclass's own fields, as `run --json` prints them. Stages read the fields."""
        return self.model_dump(mode="json", include=self.model_fields_set - {*Note.model_fields})

    def merged(self, later: "Note") -> "Note":
        """The figures and warnings of both."""
        labels = dict.fromkeys([*later.metrics, *self.metrics])
        return Note(
            counts=self.counts | later.counts,
            metrics={
                label: self.metrics.get(label, {}) | later.metrics.get(label, {})
                for label in labels
            },
            seconds=self.seconds | later.seconds,
            warnings=list(dict.fromkeys(self.warnings + later.warnings)),
        )
