"""The stages of a run. Each reads what earlier ones wrote, and returns a typed result."""
