"""Run with release 0.2's code, in a project's folder: two nights, a correction and an erasure.

What that release then knew is written to the JSON file that the argument names.
"""

import json
import sys
from pathlib import Path

from typer.testing import CliRunner

import evenhand
from evenhand.cli.app import app

ERASED, CORRECTED = "shopper-0011", Path("logs/2024-01-10.csv")


def command(name, *arguments):
    return CliRunner().invoke(app, [name, "shop.yaml", *arguments], catch_exceptions=False).stdout


command("run", "--date", "2024-01-18")
command("forget", ERASED)
Path("logs/2024-01-01.csv").unlink()
header, *rows = CORRECTED.read_text().splitlines(keepends=True)
removed = [row for row in rows if not row.startswith(ERASED)][20:30]
CORRECTED.write_text("".join([header, *(row for row in rows if row not in removed)]))
live = json.loads(command("run", "--date", "2024-01-19", "--json"))
assert live["published"]
assert "Taken for corrections" in " ".join(live["warnings"])

lists = {}
for date in ("2024-01-18", "2024-01-19"):
    command("export", "--date", date, "--to", "lists.jsonl")
    lists[date] = [json.loads(line) for line in Path("lists.jsonl").read_text().splitlines()]
    Path("lists.jsonl").unlink()
known = {
    "code": evenhand.__file__,
    "versions": json.loads(command("versions", "--json")),
    "lists": lists,
    "erased": ERASED,
    "set_aside": len(removed),
}
Path(sys.argv[1]).write_text(json.dumps(known))
