"""Run with release 0.1's code, in a project's folder: gives its home a history, as a user would.

What that release then knew is written to the JSON file that the argument names.
"""

import gzip
import json
import sys
from pathlib import Path

from typer.testing import CliRunner

import evenhand
from evenhand.cli.app import app


def command(name, *arguments):
    return CliRunner().invoke(app, [name, "shop.yaml", *arguments], catch_exceptions=False).stdout


def night(date, *arguments):
    return json.loads(command("run", "--date", date, "--json", *arguments))


night("2024-01-18")
days = sorted(Path("logs").iterdir())
for day in days[:8]:
    day.unlink()
for day in days[8:10]:
    day.with_suffix(".csv.gz").write_bytes(gzip.compress(day.read_bytes()))
    day.unlink()
night("2024-01-19", "--set", "model.factors=4")
live = night("2024-01-19")
night("2024-01-19", "--no-publish", "--set", "rerank=[]")
# A run that its own check on users stops. It leaves a work folder, and an error in MLflow.
strict = ["run", "shop.yaml", "--date=2024-01-19", "--set=validation.checks.0.severity=critical"]
assert "The events failed" in str(CliRunner().invoke(app, strict).exception)

lists = {}
for date in ("2024-01-18", "2024-01-19"):
    command("export", "--date", date, "--to", "lists.jsonl")
    lists[date] = [json.loads(line) for line in Path("lists.jsonl").read_text().splitlines()]
    Path("lists.jsonl").unlink()
known = {
    "code": evenhand.__file__,
    "versions": json.loads(command("versions", "--json")),
    "report": Path(live["details"]["report"]).read_text(),
    "lists": lists,
}
Path(sys.argv[1]).write_text(json.dumps(known))
