"""Makes a local Spark start sooner, with the JVM's class data sharing (AppCDS).

The first session on a machine lists the classes that it loads. The next one has them archived,
once, and later ones map that archive instead of reading and checking each class again. A JVM
ignores an archive that does not suit it.

The archive takes 200 MB under ~/.cache/evenhand, outside the home, and holds no data of users.
A background `spark-submit` builds it, which may outlive the command by a minute.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from evenhand.spark.installation import find_java, java_version, spark_home
from evenhand.spark.jars import cache_folder

# A session that has loaded fewer did not get as far as a query.
MIN_CLASSES = 12_000
UNUSED_SECONDS = 30 * 86_400


def startup_cache_options() -> list[str]:
    """Returns the JVM's options for using the archive or, until there is one, listing classes."""
    if java_version(find_java()) < 17:
        return []
    # A cache that cannot be written, or a user without a home for one, only costs time.
    with suppress(OSError, RuntimeError):
        folder = cache_folder() / "classes" / _folder_name()
        archive, tried = folder / "spark.jsa", folder / "tried"
        if not tried.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not (classes := _listed_earlier(folder)):
                    return [f'"-XX:DumpLoadedClassList={folder / f"{os.getpid()}.list"}"']
                tried.touch()
                _remove_unused(folder.parent)
                _dump(classes, archive)
        if archive.exists():
            os.utime(folder)
            return [f'"-XX:SharedArchiveFile={archive}"', "-Xlog:cds=off"]
    return []


def _folder_name() -> str:
    """Returns a hash of the Java and the class path, since an archive suits only those."""
    java, jars = Path(find_java()).resolve(), spark_home() / "jars"
    facts = [version("pyspark"), *(f"{path} {path.stat().st_mtime_ns}" for path in (java, jars))]
    return hashlib.sha256(str([*facts, os.environ.get("SPARK_CONF_DIR")]).encode()).hexdigest()[:16]


def _listed_earlier(folder: Path) -> list[str]:
    """Removes the class lists of ended sessions, and returns the longest if it is long enough."""
    longest: list[str] = []
    for file in folder.glob("*.list"):
        if not psutil.pid_exists(int(file.stem)):
            # A JVM that was killed may have left half a line.
            longest = max(longest, file.read_text("latin-1").splitlines()[:-1], key=len)
            file.unlink()
    return longest if len(longest) >= MIN_CLASSES else []


def _remove_unused(archives: Path) -> None:
    """Removes the archives that have not been used lately.

    Each takes 200 MB, and every upgrade of Java or Spark leaves one behind.
    """
    for folder in archives.iterdir():
        if folder.stat().st_mtime < time.time() - UNUSED_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)


def _dump(classes: list[str], archive: Path) -> None:
    """Makes the archive in the background, at the lowest priority: it takes most of a minute."""
    listed, staged = archive.with_suffix(".classes"), archive.with_suffix(".tmp")
    listed.write_text("\n".join([*classes, ""]), "latin-1")
    options = f'-Xshare:dump "-XX:SharedClassListFile={listed}" "-XX:SharedArchiveFile={staged}"'
    # Through Spark's own script, for the class path that it will give later.
    submit = [str(spark_home() / "bin" / "spark-submit"), "--driver-java-options", options]
    subprocess.run(
        ["sh", "-c", '(nice -n 19 "$@" --version && mv "$STAGED" "$ARCHIVE") &', "sh", *submit],
        env=os.environ | {"STAGED": str(staged), "ARCHIVE": str(archive)},
        cwd=archive.parent,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
