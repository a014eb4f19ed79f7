"""A home of an earlier release goes on working: where it is, after a move, and as a copy."""

import json
import re
import shutil

import mlflow
import pandas as pd
import pytest
from typer.testing import CliRunner

from evenhand.cli.app import app
from tests.support.id_search import files_under, holders

pytestmark = pytest.mark.platform

FIRST, SECOND, NEXT = "2024-01-18", "2024-01-19", "2024-01-20"


class Project:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / ".evenhand"

    def __call__(self, command, *arguments):
        line = [command, str(self.folder / "shop.yaml"), *arguments]
        done = CliRunner().invoke(app, line, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    def lists(self, *arguments):
        target = self.folder / "lists.jsonl"
        self("export", "--to", str(target), *arguments)
        return [json.loads(line) for line in target.read_text().splitlines()]

    def champion(self, users):
        """Each user's items, as the live model gives them."""
        mlflow.set_tracking_uri(f"sqlite:///{self.home}/mlflow.db")
        try:
            model = mlflow.pyfunc.load_model("models:/shop@champion")
        finally:
            mlflow.set_tracking_uri(None)
        return items_by_user(model.predict(pd.DataFrame({"user": list(users)})))

    def assert_serves(self, lists):
        assert self.lists() == lists
        assert self.champion(items_by_user(lists)) == items_by_user(lists)


def assert_describes_alike(versions, known):
    for version, earlier in zip(versions, known, strict=True):
        kept = earlier.keys() - {"lists"}
        assert {key: version[key] for key in kept} == {key: earlier[key] for key in kept}


def items_by_user(lists):
    return pd.DataFrame(lists).groupby("user")["item"].agg(list).to_dict()


@pytest.fixture
def old_project(request):
    return request.getfixturevalue(getattr(request, "param", "project_of_0_1"))


@pytest.fixture(params=["in place", "moved", "copied"])
def project(request, old_project, tmp_path, monkeypatch):
    old_project.put_back()
    original, elsewhere = old_project.folder, tmp_path / "another project"
    if request.param == "moved":
        original.rename(elsewhere)
    if request.param == "copied":
        shutil.copytree(original, elsewhere)
    project = Project(original if request.param == "in place" else elsewhere)
    monkeypatch.setenv("EVENHAND_HOME", str(project.home))
    yield project
    if request.param == "moved":
        assert not original.exists()
    if request.param == "copied":
        assert files_under(original) == files_under(old_project.pristine)


def test_it_opens_rolls_back_runs_its_next_night_and_forgets(spark, old_project, project):
    known, log = old_project.known, old_project.log
    versions = json.loads(project("versions", "--json"))
    assert [version["state"] for version in versions] == ["trial", "live", "replaced", "published"]
    assert_describes_alike(versions, known["versions"])
    assert project.lists("--date", FIRST) == known["lists"][FIRST]
    assert project.lists() == known["lists"][SECOND]
    assert "is unknown" not in project("show", old_project.odd_user)

    # A rollback returns to the date's earlier attempt first.
    project("rollback")
    project.assert_serves(project.lists("--date", SECOND))
    project("rollback")
    project.assert_serves(known["lists"][FIRST])

    night = json.loads(project("run", "--date", NEXT, "--json"))
    assert night["published"]
    assert (night["counts"]["events"], night["counts"]["rejected"]) == (len(log), 1)
    tonight = project.lists()
    project.assert_serves(tonight)

    sampled = re.findall(r"<h3>User <bdi>(shopper-\d+)", known["report"])[0]
    erased = [old_project.odd_user, sampled]
    assert all(holders(project.home, user) for user in erased)
    project("forget", *erased)
    assert [holders(project.home, user) for user in erased] == [[], []]
    project.assert_serves([row for row in tonight if row["user"] not in erased])
    visitors = [row["item"] for row in project.lists("--visitors")]
    assert project.champion(erased) == dict.fromkeys(erased, visitors)
    project("rollback")
    project.assert_serves([row for row in known["lists"][FIRST] if row["user"] not in erased])


@pytest.mark.parametrize("project", ["copied"], indirect=True)
def test_it_forgets_before_any_new_run_and_keeps_the_rest(spark, old_project, project):
    user, log = old_project.odd_user, old_project.log
    project("forget", user)
    assert holders(project.home, user) == []
    project.assert_serves(
        [row for row in old_project.known["lists"][SECOND] if row["user"] != user]
    )

    night = json.loads(project("run", "--date", NEXT, "--json"))
    assert night["counts"]["events"] == (log["user"] != user).sum()
    assert holders(project.home, user) == []


@pytest.mark.parametrize("old_project", ["project_of_0_2"], indirect=True)
@pytest.mark.parametrize("project", ["moved"], indirect=True)
def test_a_home_with_event_types_an_erased_user_and_rows_set_aside(spark, old_project, project):
    known, log = old_project.known, old_project.log
    assert_describes_alike(json.loads(project("versions", "--json")), known["versions"])
    project.assert_serves(known["lists"][SECOND])

    def rows_read(night):
        return night["counts"]["events"] + night["counts"]["duplicates"]

    night = json.loads(project("run", "--date", NEXT, "--json"))
    assert night["published"]
    assert rows_read(night) == (log["user"] != known["erased"]).sum() - known["set_aside"]
    project.assert_serves(project.lists())
    project("rollback")
    project.assert_serves(known["lists"][SECOND])

    project("restore", "2024-01-10.csv")
    restored = json.loads(project("run", "--date", NEXT, "--no-publish", "--json"))
    assert rows_read(restored) == rows_read(night) + known["set_aside"]
    assert holders(project.home, known["erased"]) == []

    # That release named a bot in its warnings, and sample users in its reports.
    reports = "".join(page.read_text() for page in project.home.rglob("report.html"))
    assert f"“{old_project.bot}”" in reports
    erased = [old_project.bot, re.findall(r'data-user="(shopper-\d+)', reports)[0]]
    project("forget", *erased)
    assert [holders(project.home, user) for user in erased] == [[], []]
