"""Versions of the published lists, and the gate before them."""
