"""A run's summary, on the command line's consoles."""

from functools import partial

from evenhand import summary
from evenhand.cli.console import errors, output

print_summary = partial(summary.print_summary, output=output, errors=errors)
