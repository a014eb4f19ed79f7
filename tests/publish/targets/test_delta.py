"""Lists are delivered without Spark, so it is Spark's own Delta that reads them back here."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from evenhand.errors import EvenhandError, InputError
from evenhand.publish.erasure.forget import forget
from evenhand.publish.files import PUBLISHED_SCHEMA
from evenhand.publish.ownership import owned_versions
from evenhand.publish.rollback import roll_back
from evenhand.publish.targets import delta
from evenhand.publish.targets.delivery import (
    deliver_live_lists,
    require_usable_target,
)
from evenhand.publish.targets.delta import Delta
from tests.publish.targets.support import write_lists
from tests.support.publishing import day, gated_run, publish_run, shop, store, store_version

pytestmark = pytest.mark.platform


@pytest.fixture
def target(tmp_path):
    return Delta(path=str(tmp_path / "lake" / "lists"))


@pytest.fixture
def warehouse(spark):
    """A fixture of this name makes the tests' Spark load Delta's jars."""
    return spark


def firsts(target):
    rows = DeltaTable(target.path).to_pyarrow_table().to_pylist()
    return {row["item"] for row in rows if row["user"] and row["rank"] == 1}


def test_each_version_is_one_commit_with_all_shelves(warehouse, target):
    store_version(day(1), item="old")
    deliver_live_lists(target, store())
    write_lists(
        store().files(store_version(day(2), item="new")).shelf("similar"), "for_item", ["7"], "B"
    )
    for _ in range(2):
        deliver_live_lists(target, store())
    table = warehouse.read.format("delta").load(target.path).where("rank = 1")
    assert set(map(tuple, table.select("shelf", "user", "for_item", "item", "date").collect())) == {
        ("main", "007", None, "new", day(2)),
        ("main", None, None, "top", day(2)),
        ("similar", None, "7", "B", day(2)),
    }
    assert DeltaTable(target.path).version() == 1


def test_rollback_and_forget_reach_it(target, client, tmp_path):
    pipeline = shop(delivery=target)
    for number in (1, 2):
        publish_run(gated_run(day(number), pipeline), f"item {number}")
    roll_back(pipeline)
    assert firsts(target) == {"item 1"}
    erasure = forget(pipeline, ["007"])
    assert (erasure.problems, erasure.removed["Delta"]) == ([], {"recommendation": 2})
    (file,) = (tmp_path / "lake").rglob("*.parquet")
    assert pq.read_table(file)["user"].to_pylist() == [None]
    assert not [x for x in (tmp_path / "lake").rglob("*.json") if '"007' in x.read_text()]


def test_a_failure_half_way_and_a_slower_rival_change_nothing(target, monkeypatch):
    store_version(day(1), item="old")
    deliver_live_lists(target, store())
    broken = store().files(store_version(day(2), item="new")).lists / "part-00001.parquet"
    broken.write_bytes(b"cut short")
    with pytest.raises(EvenhandError, match="stays as it was"):
        deliver_live_lists(target, store())
    assert firsts(target) == {"old"}
    broken.delete()

    replace, commits = delta.TableFolder._overwrite, []

    def be_overtaken(folder, table, lists):
        if lists.date == day(2):
            store_version(day(3), item="newest")
            deliver_live_lists(target, store())
        replace(folder, table, lists)
        commits.append(lists.date)

    monkeypatch.setattr(delta.TableFolder, "_overwrite", be_overtaken)
    deliver_live_lists(target, store())
    assert (firsts(target), commits) == ({"newest"}, [day(3)])


@pytest.mark.parametrize("is_first", [True, False])
def test_an_erasure_during_a_delivery_leaves_no_file_with_the_user(
    target, monkeypatch, tmp_path, is_first
):
    if not is_first:
        store_version(day(1))
        deliver_live_lists(target, store())
    store_version(day(2))
    read = delta._batches

    def read_and_erase(lists, schema):
        batches = list(read(lists, schema))
        monkeypatch.setattr(delta, "_batches", read)
        assert not forget(shop(delivery=target), ["007"]).problems
        return batches

    monkeypatch.setattr(delta, "_batches", read_and_erase)
    deliver_live_lists(target, store())
    files = (tmp_path / "lake").rglob("*.parquet")
    assert [pq.read_table(file)["user"].to_pylist() for file in files] == [[None]]


def test_a_table_made_beforehand_keeps_no_ids_in_its_log_and_a_refusal_is_named(target, tmp_path):
    store_version(day(1))
    schema = pa.schema(
        {"shelf": pa.string()}
        | {field.name: field.type for field in PUBLISHED_SCHEMA}
        | {"pipeline": pa.string(), "date": pa.date32(), "version": pa.string()}
    )
    DeltaTable.create(target.path, schema, partition_by=["shelf"])
    deliver_live_lists(target, store())
    assert firsts(target) == {"A"}
    assert not [x for x in (tmp_path / "lake").rglob("*.json") if '"007' in x.read_text()]
    DeltaTable(target.path).alter.set_table_properties({"delta.appendOnly": "true"})
    store_version(day(2))
    with pytest.raises(InputError, match="append-only"):
        require_usable_target(target, store())


def test_somebody_elses_table_or_folder_is_refused_even_if_it_is_empty(tmp_path):
    store_version(day(1))
    DeltaTable.create(tmp_path / "staging", pa.schema({"shelf": pa.string(), "sum": pa.int32()}))
    for path in (tmp_path / "staging", tmp_path):
        with pytest.raises(InputError, match="did not write"):
            deliver_live_lists(Delta(path=str(path)), store())


@pytest.mark.parametrize("is_copy", [False, True])
def test_only_its_owner_erases_the_earlier_versions_of_a_table_that_was_emptied(
    target, home, tmp_path, monkeypatch, is_copy
):
    store_version(day(1)), owned_versions(store())
    deliver_live_lists(target, store())
    DeltaTable(target.path).delete()
    if is_copy:
        monkeypatch.setenv("EVENHAND_HOME", str(shutil.copytree(home, tmp_path / "copy")))
    problems = forget(shop(delivery=target), ["007"]).problems
    files = (tmp_path / "lake").rglob("*.parquet")
    users = {user for file in files for user in pq.read_table(file)["user"].to_pylist()}
    assert bool(problems) == ("007" in users) == is_copy
