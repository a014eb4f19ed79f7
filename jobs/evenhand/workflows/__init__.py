"""Takes a run through its stages: a night, or a comparison."""
