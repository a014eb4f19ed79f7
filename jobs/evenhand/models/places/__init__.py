"""Models that know where places are."""
