"""What a shelf's guarantees bought and cost. It imports nothing heavy, as stored results use it."""

from pydantic import BaseModel


class GuaranteeOutcome(BaseModel):
    """What became of one guarantee."""

    key: str
    """Its key under `guarantees`: "coverage", or such as "exposure.0"."""
    promise: str
    """What it asks, in words."""
    bound: int
    """How many values have a floor or a ceiling. For coverage, how many items must be listed."""
    missed_before: int
    """How many of those missed it before the guarantees' step."""
    missed: int
    """How many miss it on the finished lists."""
    unmet: str = ""
    """If some do: which, and the most that can be met, in sentences that follow its full key."""


class GuaranteeSummary(BaseModel):
    """What a shelf's guarantees did to its lists. Losses are shares of the model's summed score."""

    outcomes: list[GuaranteeOutcome]
    score_loss: float
    """The loss of all lists together, against the lists before this step."""
    gap: float | None
    """No lists within the same guarantees and options have a summed score that is higher by more
    than this share. None if a guarantee is not met."""
    worst_tenth_loss: float
    """The mean loss of the tenth of the users who lose most."""
    max_replaced: int
    """The most entries that one list may have had replaced."""
    places: int
    places_replaced: int
    lists: int
    lists_changed: int

    def unmet(self, section: str = "guarantees") -> list[str]:
        """Returns some sentences for each guarantee that is not met, under this section's key."""
        return [f"{section}.{each.key} {each.unmet}" for each in self.outcomes if each.missed]
