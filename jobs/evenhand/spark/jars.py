"""The jars that a run needs besides Spark's own. Each is fetched from Maven Central once."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from evenhand.errors import EvenhandError, cause_in
from evenhand.spark.installation import Library, find_java, spark_home, spark_in_use

# The largest jar has 640 MB.
FETCH_SECONDS = 900


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "evenhand"


def jar_folder() -> Path:
    return Path(os.environ.get("EVENHAND_JARS") or cache_folder() / "jars").absolute()


def graphframes_jars() -> list[Path]:
    """Returns the paths of GraphFrames' jars, for `spark.jars` in a session of your own.

    The first call fetches them into `EVENHAND_JARS`, by default `~/.cache/evenhand/jars`.

    Raises:
        EvenhandError: If they are not there and cannot be fetched.
    """
    return jars_for(["graphframes"])


def jars_for(libraries: Iterable[Library], present: str = "") -> list[Path]:
    """Returns the libraries' jars, except those of a library that Spark has already.

    Args:
        libraries: What the job needs.
        present: The user's `spark.jars` and `spark.jars.packages`. Spark has a library if its
            first jar, in any version, is named there or is among Spark's own.
    """
    present += " ".join(jar.name for jar in (spark_home() / "jars").iterdir())
    wanted = (spark_in_use().jars[library] for library in sorted(set(libraries)))
    missing = (jars for jars in wanted if _family(jars[0]) not in present)
    return [jar for jars in missing for jar in _on_disk(jars)]


def _family(coordinates: str) -> str:
    """Returns the start of a jar's name that all its versions share, such as `delta-spark`."""
    return coordinates.split(":")[1].partition("_")[0]


def _on_disk(coordinates: tuple[str, ...]) -> list[Path]:
    """Returns the jars' paths in `jar_folder`, and fetches those that are not there yet."""
    jars = {name: jar_folder() / "{1}-{2}.jar".format(*name.split(":")) for name in coordinates}
    for name, jar in jars.items():
        if not jar.exists():
            try:
                _fetch(name, jar)
            except (subprocess.SubprocessError, OSError) as error:
                files = " and ".join(jar.name for jar in jars.values())
                raise EvenhandError(
                    f"Cannot fetch {name} from Maven Central ({_cause(error)}). Fix that, or put "
                    f"{files} in a folder and set EVENHAND_JARS to it."
                ) from None
    return list(jars.values())


def _cause(error: subprocess.SubprocessError | OSError) -> str:
    """Returns why a fetch failed, in a few words."""
    if isinstance(error, subprocess.TimeoutExpired):
        return f"it took more than {FETCH_SECONDS} seconds"
    if not isinstance(error, subprocess.CalledProcessError):
        return str(error)
    output = (error.stdout + error.stderr).decode(errors="replace")
    # Ivy calls every failure "not found", and lists what really happened below that.
    line = re.search(
        r":::: ERRORS\s+(?:HttpClientHandler: )?(.+?)(?: url=|$)", output, re.MULTILINE
    )
    line = line or re.search(
        r"(?m)^\s*(?::: \S+: |\[FAILED *\] \S+ )(.+)", output.partition("problems summary")[2]
    )
    cause = line[1] if line else cause_in(output)
    if "PKIX" in cause:
        return "Java does not trust the server's certificate; `keytool -importcert` adds one"
    return cause.strip()


def _fetch(coordinates: str, target: Path) -> None:
    """Downloads one jar with the Ivy that ships in Spark."""
    group, artifact, version = coordinates.split(":")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        subprocess.run(
            [
                *(find_java(), "-cp", str(spark_home() / "jars" / "*")),
                *("org.apache.ivy.Main", "-dependency", group, artifact, version),
                *("-confs", "master", "-cache", "cache", "-retrieve", "[artifact].[ext]"),
            ],
            cwd=scratch,
            check=True,
            capture_output=True,
            timeout=FETCH_SECONDS,
        )
        Path(scratch, f"{artifact}.jar").replace(target)
