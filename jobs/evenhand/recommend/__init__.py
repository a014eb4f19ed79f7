"""From a recipe and a fold to candidates, lists and metrics. Every way in goes through here."""
