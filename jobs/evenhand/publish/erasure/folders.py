"""A tree of files that can be read and replaced, whether Evenhand or MLflow keeps it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Protocol

import pyarrow as pa
from pyarrow import fs

from evenhand.storage import Location


class Folder(Protocol):
    """A tree of files, which are named by their paths within it."""

    def files(self) -> list[PurePosixPath]: ...

    def open(self, name: PurePosixPath) -> pa.NativeFile: ...

    def replace(self, name: PurePosixPath, content: bytes | pa.Buffer) -> None:
        """Readers see the old content or the new, and never a part of either."""

    def delete(self, name: PurePosixPath) -> None: ...


@dataclass(frozen=True)
class OwnFolder:
    """A `Folder` that Evenhand reaches directly, on a disk or an object store."""

    root: Location

    def __str__(self) -> str:
        return str(self.root)

    def files(self) -> list[PurePosixPath]:
        everything = fs.FileSelector(self.root.path, allow_not_found=True, recursive=True)
        found = self.root.file_system.get_file_info(everything)
        return sorted(PurePosixPath(x.path).relative_to(self.root.path) for x in found if x.is_file)

    def open(self, name: PurePosixPath) -> pa.NativeFile:
        return self.root.file_system.open_input_file((self.root / str(name)).path)

    def replace(self, name: PurePosixPath, content: bytes | pa.Buffer) -> None:
        (self.root / str(name)).write_bytes(content)

    def delete(self, name: PurePosixPath) -> None:
        with suppress(FileNotFoundError):
            (self.root / str(name)).delete()
