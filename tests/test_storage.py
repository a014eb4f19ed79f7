"""On S3, the files that tasks wrote get their names by a copy, which has a limit."""

import os

import boto3
import pytest

from evenhand import storage
from evenhand.airflow.local import Processes
from evenhand.storage import Location
from tests.support.cluster import BARE, start_s3

pytestmark = pytest.mark.platform


def test_files_are_moved_and_one_past_the_limit_in_parts(tmp_path, monkeypatch):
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
