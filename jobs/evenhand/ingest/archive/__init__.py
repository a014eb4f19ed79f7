"""Turns log files into immutable parts, and remembers which are done."""
