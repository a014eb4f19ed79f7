"""`Location`: a path on a disk or an object store, for both PyArrow and Spark."""

from __future__ import annotations

import functools
import json
import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evenhand.deferred import fs, pa, pq

# So many files are copied at once within S3, which does the work itself.
COPIES_AT_ONCE = 10
# S3 copies at most so many bytes in one request. A larger file is copied in parts.
LARGEST_COPY = 5 * 10**9


@dataclass(frozen=True, order=True)
class Location:
    """A file or a folder. Make one with `Location.of`, and go down from it with `/`.

    Attributes:
        address: An absolute local path, or a URI such as `s3://bucket/key`. Nothing is escaped.
    """

    address: str

    @staticmethod
    def of(path: str | Path) -> Location:
        text = str(path).removeprefix("file://").replace("s3a://", "s3://", 1)
        return Location(text.rstrip("/") if "://" in text else os.path.abspath(text))  # noqa: PTH100

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.address}/{name}")

    def __str__(self) -> str:
        return self.address

    @property
    def name(self) -> str:
        return posixpath.basename(self.address)

    @property
    def parent(self) -> Location:
        return Location(posixpath.dirname(self.address))

    @property
    def is_local(self) -> bool:
        return "://" not in self.address

    @property
    def is_on_s3(self) -> bool:
        return self.address.startswith("s3://")

    @property
    def file_system(self) -> fs.FileSystem:
        if self.is_local:
            return fs.LocalFileSystem()
        scheme, rest = self.address.split("://", 1)
        return _file_system(scheme, rest.split("/")[0])

    @property
    def path(self) -> str:
        """The path within `file_system`."""
        scheme, _, rest = self.address.rpartition("://")
        return "/" + rest.partition("/")[2] if scheme == "hdfs" else rest

    @property
    def spark_uri(self) -> str:
        return f"file://{self}" if self.is_local else self.address.replace("s3://", "s3a://", 1)

    def exists(self) -> bool:
        return bool(self.file_system.get_file_info(self.path).type != fs.FileType.NotFound)

    def children(self) -> list[Location]:
        """Returns what a folder holds, in order of name. A missing folder holds nothing."""
        entries = self.file_system.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(self / entry.base_name for entry in entries)

    def delete(self) -> None:
        """Deletes a file, or a folder with all that it holds. A missing one is no error."""
        # Another run may be deleting the same files.
        with suppress(FileNotFoundError):
            match self.file_system.get_file_info(self.path).type:
                case fs.FileType.Directory:
                    self.file_system.delete_dir(self.path)
                case fs.FileType.File:
                    self.file_system.delete_file(self.path)

    def copy_to(self, target: Location) -> None:
        """Copies a file, or a folder with all that it holds."""
        is_folder = self.file_system.get_file_info(self.path).type == fs.FileType.Directory
        (target if is_folder else target.parent).make_folder()
        fs.copy_files(
            self.path,
            target.path,
            source_filesystem=self.file_system,
            destination_filesystem=target.file_system,
        )

    @contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """Opens a file of any size to write. Readers see it if the block ends without error."""
        with tempfile.TemporaryDirectory() as scratch:
            # S3 has no renaming, and the copy that stands in for it ends at 5 GB.
            folder = Location(scratch) if self.is_on_s3 else self.parent
            staged = folder / f".{uuid.uuid4().hex}.tmp"
            folder.make_folder()
            try:
                with staged.file_system.open_output_stream(staged.path, compression=None) as stream:
                    yield stream
                if self.is_on_s3:
                    # PyArrow would complete an upload that has failed half-way.
                    with self._s3_client() as client:
                        client.upload_file(staged.path, *self.path.split("/", 1))
                else:
                    self.file_system.move(staged.path, self.path)
            finally:
                staged.delete()

    def move_in(self, files: Mapping[str, Location]) -> None:
        """Moves files of the same file system into this folder, under the names that are given."""
        if not self.is_on_s3:
            for name, file in files.items():
                self.file_system.move(file.path, (self / name).path)
            return

        # On S3 a move is a copy, which PyArrow cannot make in parts.
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(multipart_threshold=LARGEST_COPY)

        def move(name: str) -> None:
            source = dict(zip(("Bucket", "Key"), files[name].path.split("/", 1), strict=True))
            client.copy(source, *(self / name).path.split("/", 1), Config=config)
            client.delete_object(**source)

        with self._s3_client() as client, ThreadPoolExecutor(COPIES_AT_ONCE) as threads:
            list(threads.map(move, files))

    @contextmanager
    def _s3_client(self) -> Iterator[Any]:
        """A client of boto3, whose errors are raised as `OSError`, as PyArrow's are."""
        import boto3
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError
        from s3transfer.exceptions import S3CopyFailedError

        try:
            yield boto3.Session().client("s3", region_name=self.file_system.region or None)
        except (Boto3Error, BotoCoreError, ClientError, S3CopyFailedError) as error:
            raise OSError(str(error)) from None

    def make_folder(self) -> None:
        """Makes this folder and its parents. An object store needs none."""
        if self.is_local:
            self.file_system.create_dir(self.path)

    def read_bytes(self) -> bytes:
        with self.file_system.open_input_stream(self.path, compression=None) as stream:
            return bytes(stream.read())

    def write_bytes(self, content: bytes | pa.Buffer) -> None:
        """Writes the file so that readers see all of it or none, also after a power cut."""
        if not self.is_local:
            with self.file_system.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)
            return
        self.parent.make_folder()
        staged = Path(self.parent.path, f".{uuid.uuid4().hex}.tmp")
        try:
            staged.write_bytes(content)
            _flush(staged)
            staged.replace(self.path)
        finally:
            staged.unlink(missing_ok=True)
        _flush(staged.parent)

    def sync(self) -> None:
        """Waits until this file, or this folder with all that it holds, is really on the disk."""
        if self.is_local:
            path = Path(self.path)
            for entry in (*path.rglob("*"), path, path.parent):
                _flush(entry)

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def write_json(self, document: Any) -> None:
        self.write_bytes(json.dumps(document, indent=1).encode())

    def read_table(self, **options: Any) -> pa.Table:
        """Reads a Parquet file or a folder of them, with the options of `pq.read_table`."""
        return pq.read_table(self.path, filesystem=self.file_system, **options)

    def write_table(self, table: pa.Table) -> None:
        """Writes a Parquet file, as safely as `write_bytes` does."""
        buffer = pa.BufferOutputStream()
        pq.write_table(table, buffer)
        self.write_bytes(buffer.getvalue())


@functools.cache
def _file_system(scheme: str, authority: str) -> fs.FileSystem:
    if scheme == "s3":
        return fs.S3FileSystem(
            endpoint_override=os.environ.get("AWS_ENDPOINT_URL"),
            region=_region_of(authority),
            access_key=os.environ.get("AWS_ACCESS_KEY_ID"),
            secret_key=os.environ.get("AWS_SECRET_ACCESS_KEY"),
            session_token=os.environ.get("AWS_SESSION_TOKEN"),
        )
    return fs.FileSystem.from_uri(f"{scheme}://{authority}/")[0]


def _region_of(bucket: str) -> str | None:
    """Returns the bucket's region. AWS is asked for it, unless the bucket is in another store."""
    if not os.environ.get("AWS_ENDPOINT_URL"):
        with suppress(OSError):
            return str(fs.resolve_s3_region(bucket))
    return os.environ.get("AWS_REGION")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
