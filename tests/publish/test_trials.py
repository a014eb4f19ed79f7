"""Which runs are trials, and when a run without a date has nothing new."""

import datetime as dt
import shutil
from pathlib import Path

import pytest

from evenhand.config.load import load_pipeline
from evenhand.errors import GateError
from evenhand.pipeline import trials
from evenhand.pipeline.attempts import remove_expired
from evenhand.pipeline.results import RunSummary
from evenhand.pipeline.run import Run, new_run_id
from evenhand.pipeline.run_input import ITEMS, items_fingerprint
from evenhand.pipeline.stages import gate as gate_stage
from evenhand.pipeline.stages.gate import check_before_training, gate_result
from evenhand.publish.stored_config import changed_settings, describe_changes, redacted_config
from tests.support.publishing import COUNTS, day, ingest_result, store, store_version, write_config

LIVE = day(10)


@pytest.fixture
def file(tmp_path):
    return Path(write_config(tmp_path))


def plain_run(file, *overrides, date=LIVE, **flags):
    """As `evenhand run` makes it when neither --publish nor --no-publish is given."""
    flags = {"detect_trial": True} | flags
    pipeline = load_pipeline(file, overrides)
    return Run(pipeline, new_run_id(), date, overrides=overrides, file=file, **flags)


def publish(run, **fields):
    store_version(run.date, config=redacted_config(run.pipeline), **fields)
    trials.remember_pipeline_file(run)


def outcome(run, **figures):
    result = gate_result(run, RunSummary.of([ingest_result(run.date, **figures)]), {})
    return "trial" if result.trial else "published" if result.gate.passed else "refused"


@pytest.mark.parametrize(
    ("override", "date", "expected"),
    [
        ("model.factors=64", LIVE, "trial"),
        ("rerank=[]", LIVE, "trial"),
        ("rules.block=[A]", LIVE, "trial"),
        ("model.factors=64", day(11), "trial"),
        ("split.fraction=0.1", LIVE, "trial"),
        ("split.fraction=0.1", day(11), "published"),
        ("model.factors=64", day(9), "trial"),
        ("source.path=elsewhere", day(9), "published"),
        ("model.factors=32", LIVE, "published"),
        ("source.path=elsewhere", LIVE, "trial"),
        ("source.path=elsewhere", day(11), "published"),
        ("source.missing_files=drop", LIVE, "published"),
        ("spark.partitions=3", LIVE, "published"),
        ("gate.max_ndcg_drop=0.9", LIVE, "published"),
    ],
)
def test_a_setting_that_shapes_the_lists_makes_a_trial(file, override, date, expected):
    assert outcome(plain_run(file, override, date=date)) == "published"
    publish(plain_run(file))
    assert outcome(plain_run(file, override, date=date)) == expected
    assert outcome(plain_run(file, override, date=date, detect_trial=False)) == "published"


def test_a_trial_with_bad_lists_on_a_new_date_is_refused(file):
    publish(plain_run(file))
    assert outcome(plain_run(file, "model.type=random"), ndcg=0.001) == "trial"
    assert outcome(plain_run(file, "model.type=random", date=day(11)), ndcg=0.001) == "refused"


def test_the_same_overrides_each_night_and_edits_of_the_file_publish(file):
    publish(plain_run(file, "model.factors=64"))
    write_config(file.parent, depth=50)
    assert outcome(plain_run(file, "model.factors=64", date=day(11))) == "published"
    assert outcome(plain_run(file, date=day(11))) == "published"


def test_a_schedule_that_only_makes_trials_is_refused_from_its_second_night(file):
    def night(number, override):
        run = plain_run(file, override, date=day(number))
        result = gate_result(run, RunSummary.of([ingest_result(run.date)]), {})
        store_version(
            run.date,
            config=redacted_config(run.pipeline),
            publish=not result.trial,
            gate=result.gate,
        )
        return store().versions(run.date)[0]

    publish(plain_run(file, "rules.block=[A]"))
    assert night(11, "rules.block=[B]").state == "trial"
    assert night(11, "rules.block=[C]").state == "trial"
    (reason,) = night(12, "rules.block=[D]").manifest.gate.reasons
    assert "--publish" in reason
    assert night(13, "rules.block=[E]").state == "refused"
    assert night(13, "depth=50").state == "trial"
    publish(plain_run(file, date=day(13)))
    assert night(14, "rules.block=[F]").state == "trial"


def test_a_file_behind_a_link_stays_the_pipelines_own_when_the_link_moves_on(tmp_path):
    link = tmp_path / "current"
    for release, depth in (("1", 50), ("2", 60)):
        (tmp_path / release).mkdir()
        write_config(tmp_path / release, depth=depth)
    link.symlink_to("1")
    publish(plain_run(link / "shop.yaml"))
    link.unlink()
    link.symlink_to("2")
    assert outcome(plain_run(link / "shop.yaml", date=day(11))) == "published"


def test_no_trial_shortens_the_retention(file, client):
    write_config(file.parent, retention={"days": 365})
    written = dt.datetime.now(dt.UTC) - dt.timedelta(100)
    for number in (1, 2, 3):
        publish(plain_run(file, date=day(number)), written=written)
    (file.parent / "mine").mkdir()
    for trial in (
        plain_run(Path(write_config(file.parent / "mine", depth=50))),
        plain_run(file, "retention.days=0", publish=False, detect_trial=False),
        # Before ingest, a run without --date does not know its date.
        plain_run(file, "retention.days=0", "depth=50", date=None),
    ):
        assert not remove_expired(trial)
        assert len(list(store().published())) == 3
    assert not remove_expired(plain_run(file, "retention.days=30"))
    assert len(list(store().published())) == 2


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("rerank=[{type: eqnet}]", "without rerank.1"),
        ("rerank=[]", "rerank=[]"),
        ("model={type: popular}", "model.type=popular"),
        ("rules.pin=[{item: a, rank: 2}]", "rules.pin.0.item=a rules.pin.0.rank=2"),
    ],
)
def test_a_trial_is_named_for_what_it_changes(file, override, words):
    write_config(file.parent, rerank=[{"type": "eqnet"}, {"type": "fair"}])
    publish(plain_run(file))
    assert describe_changes(trials.distinguishing_settings(plain_run(file, override))) == words


def test_a_class_that_the_live_version_names_may_be_gone(file):
    config = redacted_config(plain_run(file).pipeline)
    store_version(
        LIVE, config=config | {"model": {"type": "gone:Gone"}, "rerank": [{"type": "gone:Step"}]}
    )
    assert outcome(plain_run(file, date=day(11))) == "published"
    assert trials.distinguishing_settings(plain_run(file))["model.type"] == "als"


def test_a_copy_of_the_file_is_a_trial_until_it_is_asked_to_publish(file):
    publish(plain_run(file))
    copy = Path(shutil.copy(file, file.with_name("try.yaml")))
    publish(plain_run(copy))
    copy.write_text(file.read_text().replace("{", '{"depth": 50, ', 1))
    assert outcome(plain_run(copy)) == "trial"
    publish(plain_run(copy, detect_trial=False))
    assert outcome(plain_run(file, date=day(11))) == "published"


def test_a_renamed_file_is_still_the_pipelines_own(file):
    publish(plain_run(file))
    write_config(file.parent, depth=50)
    assert outcome(plain_run(file.rename(file.with_name("new.yaml")))) == "published"


class TestARunWithoutADate:
    INPUT = ingest_result(LIVE).details["input"]

    @pytest.fixture(autouse=True)
    def only_the_feed(self, monkeypatch):
        monkeypatch.setattr(gate_stage, "prepare_to_sync", lambda *arguments, **options: None)

    def is_stopped(self, run, days_later=31, fingerprint="f", **counts):
        result = ingest_result(LIVE, **{"rows": 1000} | counts)
        result.input.fingerprint = fingerprint
        run.save_result(0, "ingest", result)
        try:
            check_before_training(
                run, dt.datetime.combine(LIVE + dt.timedelta(days_later), dt.time(2), dt.UTC)
            )
        except GateError as refusal:
            return f"is {days_later} days old" in str(refusal)
        return False

    def test_is_stopped_once_its_feed_has_been_silent_too_long(self, file):
        assert not self.is_stopped(plain_run(file, date=None))
        publish(plain_run(file), counts=COUNTS | {"rows": 1000}, input=self.INPUT)
        assert not self.is_stopped(plain_run(file, date=None), days_later=14)
        assert self.is_stopped(plain_run(file, date=None), days_later=15)
        assert self.is_stopped(plain_run(file, date=None), fingerprint="g", rows=1200, filtered=200)

    def test_is_stopped_also_where_a_later_date_is_live(self, file):
        for date in (LIVE, day(12)):
            publish(plain_run(file, date=date), counts=COUNTS | {"rows": 1000}, input=self.INPUT)
        assert self.is_stopped(plain_run(file, date=None))

    @pytest.mark.parametrize(("age_when_published", "is_stopped"), [(1, True), (30, False)])
    def test_takes_a_new_items_file_for_news_only_on_an_old_log(
        self, file, age_when_published, is_stopped
    ):
        def with_items(content):
            run = plain_run(file, date=None)
            (run.work / ITEMS).write_bytes(content)
            return run

        publish(
            plain_run(file),
            counts=COUNTS | {"rows": 1000},
            input=self.INPUT,
            items_fingerprint=items_fingerprint(with_items(b"A")),
            started=dt.datetime.combine(LIVE + dt.timedelta(age_when_published), dt.time(), dt.UTC),
        )
        assert self.is_stopped(with_items(b"A"))
        assert self.is_stopped(with_items(b"B")) == is_stopped

    def test_goes_on_if_there_is_anything_to_do(self, file):
        publish(plain_run(file), counts=COUNTS | {"rows": 1000}, input=self.INPUT)
        assert not self.is_stopped(plain_run(file))
        assert not self.is_stopped(plain_run(file, date=None, publish=False))
        assert not self.is_stopped(plain_run(file, date=None), rows=1001)
        assert not self.is_stopped(plain_run(file, date=None), fingerprint="corrected")
        assert not self.is_stopped(plain_run(file, "retention.days=9", date=None))
        store().mark_sync_pending()
        assert not self.is_stopped(plain_run(file, date=None))


def test_the_same_keys_change_in_both_directions_and_a_new_empty_list_is_no_change():
    shelf = {"for": "user", "model": {"type": "mine:Model"}}
    old, new, promised = (
        {"shelves": {"a": shelf | more}}
        for more in ({}, *({"guarantees": {"exposure": x}} for x in ([], [{"each": "item"}])))
    )
    assert changed_settings(old, new) == changed_settings(new, old) == {}
    keys = {"shelves.a.guarantees.exposure", "shelves.a.guarantees.exposure.0.each"}
    assert changed_settings(new, promised).keys() == changed_settings(promised, new).keys() == keys
