"""Which runs are experiments, and when a run without a date has nothing new."""

import datetime as dt
import shutil
from pathlib import Path

import pytest

from evenhand.config.load import load_pipeline
from evenhand.errors import GateError
from evenhand.publishing import intent, live
from evenhand.publishing.admission import admit
from evenhand.runs.results import Summary
from evenhand.runs.run import Run, new_run_id
from evenhand.stages.gate import judge
from evenhand.store.secrets import public_config
from tests.store.support import COUNTS, day, keep, store, summary, write_config

LIVE = day(10)


@pytest.fixture
def file(tmp_path):
    return Path(write_config(tmp_path))


def plain_run(file, *overrides, date=LIVE, **flags):
    """As `evenhand run` makes it when neither --publish nor --no-publish is given."""
    flags = {"unless_experiment": True} | flags
    pipeline = load_pipeline(file, overrides)
    return Run(pipeline, new_run_id(), date, overrides=overrides, file=file, **flags)


def publish(run, **fields):
    keep(run.date, config=public_config(run.pipeline), **fields)
    intent.remember_file(run)


def outcome(run, **figures):
    judged = judge(run, Summary.of([summary(run.date, **figures)]), {})
    return "trial" if judged.trial else "published" if judged.gate.passed else "refused"


@pytest.mark.parametrize(
    ("override", "date", "expected"),
    [
        ("model.factors=64", LIVE, "trial"),
        ("rerank=[]", LIVE, "trial"),
        ("rules.block=[A]", LIVE, "trial"),
        ("model.factors=64", day(11), "trial"),
        ("split.fraction=0.1", LIVE, "trial"),
        ("split.fraction=0.1", day(11), "published"),
        ("model.factors=64", day(9), "published"),
        ("model.factors=32", LIVE, "published"),
        ("source.path=elsewhere", LIVE, "published"),
        ("source.missing_files=drop", LIVE, "published"),
        ("spark.partitions=3", LIVE, "published"),
        ("gate.max_ndcg_drop=0.9", LIVE, "published"),
    ],
)
def test_a_setting_that_would_displace_lists_makes_a_trial(file, override, date, expected):
    assert outcome(plain_run(file, override, date=date)) == "published"
    publish(plain_run(file))
    assert outcome(plain_run(file, override, date=date)) == expected
    assert outcome(plain_run(file, override, date=date, unless_experiment=False)) == "published"


def test_a_ruinous_experiment_on_a_new_date_is_refused(file):
    publish(plain_run(file))
    assert outcome(plain_run(file, "model.type=random"), ndcg=0.001) == "trial"
    assert outcome(plain_run(file, "model.type=random", date=day(11)), ndcg=0.001) == "refused"


def test_the_same_overrides_each_night_and_edits_of_the_file_publish(file):
    publish(plain_run(file, "model.factors=64"))
    write_config(file.parent, depth=50)
    assert outcome(plain_run(file, "model.factors=64", date=day(11))) == "published"
    assert outcome(plain_run(file, date=day(11))) == "published"


def test_a_copy_of_the_file_is_an_experiment_until_it_is_asked_to_publish(file):
    publish(plain_run(file))
    copy = Path(shutil.copy(file, file.with_name("try.yaml")))
    publish(plain_run(copy))
    copy.write_text(file.read_text().replace("{", '{"depth": 50, ', 1))
    assert outcome(plain_run(copy)) == "trial"
    publish(plain_run(copy, unless_experiment=False))
    assert outcome(plain_run(file, date=day(11))) == "published"


def test_a_renamed_file_is_still_the_pipelines_own(file):
    publish(plain_run(file))
    write_config(file.parent, depth=50)
    assert outcome(plain_run(file.rename(file.with_name("new.yaml")))) == "published"


class TestARunWithoutADate:
    INPUT = summary(LIVE).details["input"]

    @pytest.fixture(autouse=True)
    def only_the_feed(self, monkeypatch):
        monkeypatch.setattr(live, "require_ownership", lambda *arguments, **options: None)

    def is_stopped(self, run, days_later=31, fingerprint="f", **counts):
        note = summary(LIVE, **{"rows": 1000} | counts)
        note.input.fingerprint = fingerprint
        run.write_note(0, "ingest", note)
        try:
            admit(run, dt.datetime.combine(LIVE + dt.timedelta(days_later), dt.time(2), dt.UTC))
        except GateError as refusal:
            return f"is {days_later} days old" in str(refusal)
        return False

    def test_is_stopped_once_its_feed_has_been_silent_too_long(self, file):
        assert not self.is_stopped(plain_run(file, date=None))
        publish(plain_run(file), counts=COUNTS | {"rows": 1000}, input=self.INPUT)
        assert not self.is_stopped(plain_run(file, date=None), days_later=14)
        assert self.is_stopped(plain_run(file, date=None), days_later=15)
        assert self.is_stopped(plain_run(file, date=None), fingerprint="g", rows=1200, filtered=200)

    def test_goes_on_if_there_is_anything_to_do(self, file):
        publish(plain_run(file), counts=COUNTS | {"rows": 1000}, input=self.INPUT)
        assert not self.is_stopped(plain_run(file))
        assert not self.is_stopped(plain_run(file, date=None, publish=False))
        assert not self.is_stopped(plain_run(file, date=None), rows=1001)
        assert not self.is_stopped(plain_run(file, date=None), fingerprint="corrected")
        assert not self.is_stopped(plain_run(file, "retention.days=9", date=None))
        store().mark_copies_behind()
        assert not self.is_stopped(plain_run(file, date=None))
