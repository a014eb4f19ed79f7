import os
import shutil

import boto3
import pytest
from pyarrow import fs

from evenhand import storage
from evenhand.airflow.local import Processes
from evenhand.storage import Location
from tests.support.cluster import BARE, start_s3


def test_deleting_files_that_another_process_has_just_deleted_is_no_error(tmp_path, monkeypatch):
    folder = Location.of(tmp_path / "old")
    (folder / "part").write_bytes(b"x")

    class Overtaken(fs.LocalFileSystem):
        def delete_dir(self, path):
            shutil.rmtree(path)
            super().delete_dir(path)

    monkeypatch.setattr(Location, "file_system", Overtaken())
    folder.delete()
    assert not folder.exists()


def test_each_bucket_is_opened_in_its_own_region(monkeypatch):
    regions = {"logs": "eu-west-1", "lists": "us-west-2"}
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setattr(storage.fs, "resolve_s3_region", regions.get)
    assert {bucket: storage._region_of(bucket) for bucket in regions} == regions


@pytest.mark.platform
def test_files_on_s3_are_moved_and_one_past_the_limit_in_parts(tmp_path, monkeypatch):
    # Each test's server has an endpoint of its own, and file systems are cached by bucket.
    monkeypatch.setattr(storage, "_file_system", storage._file_system.__wrapped__)
    with Processes(tmp_path / "logs", BARE) as processes:
        variables = start_s3(processes, tmp_path / "s3") | {"AWS_EC2_METADATA_DISABLED": "true"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        folder, contents = Location.of("s3://shop/lists"), {"a": os.urandom(9 << 20), "b": b"x"}
        for name, content in contents.items():
            (folder / "_attempts" / name).write_bytes(content)
        folder.move_in({name: folder / "_attempts" / name for name in contents})
        assert {name: (folder / name).read_bytes() for name in contents} == contents
        assert not (folder / "_attempts").children()

        monkeypatch.setattr(storage, "LARGEST_COPY", 8 << 20)
        client = boto3.Session().client("s3")
        client.put_object(Bucket="shop", Key="lists/large", Body=contents["a"])
        folder.move_in({"moved": folder / "large"})
        assert (folder / "moved").read_bytes() == contents["a"]
        # The tag of an object that was put together from parts ends with their number.
        assert client.head_object(Bucket="shop", Key="lists/moved")["ETag"].endswith('-2"')
        with pytest.raises(OSError, match="Not Found"):
            folder.move_in({"c": folder / "missing"})
