"""Erasing from one version's folder."""

from dataclasses import dataclass
from itertools import count

import pytest

from evenhand.ingest.erased import ErasedUsers
from evenhand.publish.erasure.files import ErasedUserMatcher, FolderEraser, StorageFolder
from evenhand.publish.files import VersionFiles
from evenhand.storage import Location
from tests.publish.erasure.support import ANN, USERS, write_files
from tests.support.id_search import files_under, holders


@pytest.fixture
def files(tmp_path):
    files = VersionFiles(Location.of(tmp_path / "version"))
    write_files(files)
    return files


def erase(folder, *users, **options):
    record = ErasedUsers.record(folder.root.parent, users)
    eraser = FolderEraser(folder, ErasedUserMatcher(record), **options)
    eraser.erase()
    return eraser


def test_only_the_users_rows_go_and_only_files_that_hold_them_are_written(files):
    tables = files.lists, files.users, files.factors / "users.parquet"
    lists, users, factors = (table.read_table().to_pylist() for table in tables)
    before = files_under(files.folder.path)
    removed = erase(StorageFolder(files.folder), "17").removed

    assert removed == {"recommendation": 2, "user record": 1, "factor row": 1, "report passage": 1}
    assert [table.read_table().to_pylist() for table in tables] == [
        [row for row in lists if row["user"] != "17"],
        [row for row in users if row["user"] != "17"],
        [row for row in factors if row["number"] != USERS.index("17")],
    ]
    after = files_under(files.folder.path)
    assert after["artifacts/report.html"].startswith(b"<table><tr><td>7</td></tr></table>")
    assert b"<article" not in after["artifacts/report.html"]
    assert {name for name in before if after[name] != before[name]} == {
        *("lists/part-00000.parquet", "users/part-00000.parquet"),
        *("factors/users.parquet", "artifacts/report.html"),
    }
    assert not erase(Failing(files.folder, iter([True])), "17").removed


@dataclass(frozen=True)
class Failing(StorageFolder):
    """Each write takes the next of `fails`."""

    fails: object

    def replace(self, name, content):
        if next(self.fails):
            (self.root / str(name.with_name(".cut-short.tmp"))).write_bytes(content[:-9])
            raise OSError("No space left on device")
        super().replace(name, content)


@pytest.mark.parametrize("fatal", range(4))
def test_a_repeat_finishes_after_a_crash_at_any_write(files, tmp_path, fatal):
    undisturbed = Location.of(tmp_path / "undisturbed")
    files.folder.copy_to(undisturbed)
    erase(StorageFolder(undisturbed), ANN)
    with pytest.raises(OSError, match="No space"):
        erase(Failing(files.folder, (write == fatal for write in count())), ANN)
    erase(StorageFolder(files.folder), ANN)
    assert files_under(files.folder.path) == files_under(undisturbed.path)
    assert holders(tmp_path, ANN) == []


def test_half_a_file_is_reported_in_a_version_and_deleted_from_an_abandoned_one(files):
    part = files.lists / "part-00001.parquet"
    part.write_bytes(part.read_bytes()[:-20])
    assert list(map(str, erase(StorageFolder(files.folder), ANN).unreadable)) == [
        f"lists/{part.name}"
    ]
    assert holders(files.folder.path, ANN) == [f"lists/{part.name}"]
    erase(StorageFolder(files.folder), ANN, is_abandoned=True)
    assert holders(files.folder.path, ANN) == []


def test_spark_still_reads_what_it_wrote_even_when_nobody_is_left(spark, files):
    written = spark.createDataFrame([(ANN, 1), ("7", 1)], "user string, rank int").coalesce(1)
    written.write.mode("overwrite").parquet(files.lists.spark_uri)
    for user, left in ((ANN, ["7"]), ("7", [])):
        erase(StorageFolder(files.folder), user)
        assert [row.user for row in spark.read.parquet(files.lists.spark_uri).collect()] == left
