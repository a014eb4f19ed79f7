"""A private folder for the JVM's temporary files."""

import os
import stat
import tempfile
from pathlib import Path


def private_scratch() -> Path:
    """A temporary folder that only this user may read.

    Spark spills events and lists into folders that anybody may read, so they go inside this.
    It is one folder for all of a user's runs, and Spark removes what it put there when it exits.
    """
    folder = Path(tempfile.gettempdir(), f"evenhand-spark-{os.geteuid()}")
    folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid == os.geteuid() and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077:
        return folder
    # Somebody else took the name first.
    return Path(tempfile.mkdtemp(prefix="evenhand-spark-"))
