"""`evenhand up`: runs Airflow and MLflow on this machine, listening on loopback only."""

import fcntl
import http.client
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any, Self

import psutil

from evenhand.errors import EvenhandError, InputError
from evenhand.home import create_home, evenhand_home, local_home
from evenhand.publish.mlflow.backend import artifact_root, home_store_uri, is_database, sqlite_uri

HOST = "127.0.0.1"
AIRFLOW = (sys.executable, "-m", "airflow")
MLFLOW = (sys.executable, "-m", "mlflow")
AIRFLOW_HEALTH = "/api/v2/monitor/health"
START_TIMEOUT_SECONDS = 600
STOP_TIMEOUT_SECONDS = 15
# MLflow's rule.
MIN_PASSWORD_LENGTH = 12
# The pool of rollbacks and repeated deliveries.
OPERATIONS_POOL = "evenhand_operations"

# An installed wheel has no dags/ or plugins/ folder, so these are written to Airflow's home.
AIRFLOW_HOME_FILES = {
    "dags/evenhand_dags.py": """\
import os

from evenhand.airflow.dags import pipeline_dags

globals().update(pipeline_dags(os.environ["EVENHAND_CONF"]))
""",
    "plugins/evenhand_plugin.py": "from evenhand.airflow.plugin import EvenhandPlugin\n",
    "config/airflow_local_settings.py": """\
from sqlalchemy import Engine

from evenhand.airflow.local import lock_at_savepoints, task_policy

lock_at_savepoints(Engine)
__all__ = ["task_policy"]
""",
}


@dataclass(frozen=True)
class LocalPlatform:
    """Airflow's servers and MLflow's, with their databases in the home.

    Attributes:
        folder: Holds the pipeline files.
        airflow_port: The port of Airflow's UI and API.
        mlflow_port: The port of MLflow's UI, if that is served.
        tasks: How many tasks may run at once.
    """

    folder: Path
    airflow_port: int
    mlflow_port: int
    tasks: int

    @property
    def home(self) -> Path:
        """Airflow's own home. The underscore keeps it apart from any pipeline's folder."""
        return local_home() / "_airflow"

    @property
    def password_file(self) -> Path:
        return self.home / "passwords.json"

    @property
    def airflow_url(self) -> str:
        return f"http://{HOST}:{self.airflow_port}"

    @property
    def serves_mlflow(self) -> bool:
        """False where runs go to a service such as the team's own, or MLflow's UI is missing."""
        uri = os.environ.get("MLFLOW_TRACKING_URI")
        has_ui = all(any(distributions(name=name)) for name in ("mlflow", "flask-wtf"))
        return (not uri or is_database(uri)) and has_ui

    @property
    def mlflow_url(self) -> str:
        if self.serves_mlflow:
            return f"http://{HOST}:{self.mlflow_port}"
        uri = os.environ.get("MLFLOW_TRACKING_URI", "")
        return os.environ.get("EVENHAND_MLFLOW_URL") or ("" if is_database(uri) else uri)

    @contextmanager
    def running(self) -> Iterator["Processes"]:
        """Starts the servers, waits until they answer, and stops them when the block ends."""
        _require_free_port(self.airflow_port, "--airflow-port")
        if self.serves_mlflow:
            _require_free_port(self.mlflow_port, "--mlflow-port")
            if self.mlflow_port == self.airflow_port:
                raise InputError("--airflow-port and --mlflow-port must differ.")
        with (
            self._prepared_home(),
            Processes(self.home / "servers", self.environment()) as processes,
        ):
            if self.serves_mlflow:
                self._start_mlflow(processes)
            self._start_airflow(processes)
            processes.wait_until(self._airflow_is_ready, "Airflow")
            if self.serves_mlflow:
                processes.wait_until(lambda: bool(_http_get(self.mlflow_port, "/health")), "MLflow")
            yield processes

    def environment(self) -> dict[str, str]:
        """Returns the servers' variables, without the shell's that may name another Airflow."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("AIRFLOW__", "AIRFLOW_CONFIG", "MLFLOW_AUTH_"))
        }
        master = os.environ.get("EVENHAND_SPARK_MASTER") or "local[*]"
        proxy_exceptions = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
        return {
            "AIRFLOW_CONN_SPARK_DEFAULT": json.dumps({"conn_type": "spark", "host": master}),
            **inherited,
            "no_proxy": f"{HOST},{proxy_exceptions}".rstrip(","),
            "EVENHAND_HOME": str(evenhand_home()),
            "EVENHAND_CONF": str(self.folder.absolute()),
            "EVENHAND_MLFLOW_URL": self.mlflow_url,
            "AIRFLOW_HOME": str(self.home),
            "AIRFLOW__API__BASE_URL": self.airflow_url,
            "AIRFLOW__API__HOST": HOST,
            "AIRFLOW__API__INSTANCE_NAME": "Evenhand",
            "AIRFLOW__API__PORT": str(self.airflow_port),
            "AIRFLOW__CORE__DAGS_FOLDER": str(self.home / "dags"),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__PARALLELISM": str(sum(x["slots"] for x in pools(self.tasks).values())),
            "AIRFLOW__CORE__PLUGINS_FOLDER": str(self.home / "plugins"),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(self.password_file),
            # These are spelt out because airflow.cfg keeps the paths of a home that has moved.
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.home}/airflow.db?timeout=60",
            "AIRFLOW__LOGGING__BASE_LOG_FOLDER": str(self.home / "logs"),
        }

    @contextmanager
    def _prepared_home(self) -> Iterator[None]:
        """Writes Airflow's files, and keeps a second `evenhand up` out during the block."""
        create_home()
        self.home.mkdir(mode=0o700, exist_ok=True)
        with (self.home / "up.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"`evenhand up` is already running for {local_home()}.") from None
            for name, text in AIRFLOW_HOME_FILES.items():
                (self.home / name).parent.mkdir(exist_ok=True)
                (self.home / name).write_text(text)
            # Airflow would print a password of its own making, and save it for all to read.
            self.password_file.touch(mode=0o600)
            if not self.password_file.stat().st_size:
                self.password_file.write_text(json.dumps({"admin": secrets.token_urlsafe(18)}))
            yield

    def _start_airflow(self, processes: "Processes") -> None:
        migrated = self.home / f"migrated-{version('apache-airflow-core')}"
        if not (migrated.exists() and (self.home / "airflow.db").exists()):
            processes.run("airflow-db-migrate", [*AIRFLOW, "db", "migrate"])
            migrated.touch()
        processes.start("airflow-api-server", [*AIRFLOW, "api-server"])
        processes.start("airflow-dag-processor", [*AIRFLOW, "dag-processor"])
        (self.home / "pools.json").write_text(json.dumps(pools(self.tasks)))
        processes.run("airflow-pools", [*AIRFLOW, "pools", "import", str(self.home / "pools.json")])
        # The scheduler resumes runs at once, and a task that finds no API server loses a try.
        processes.wait_until(lambda: bool(_http_get(self.airflow_port, AIRFLOW_HEALTH)), "Airflow")
        # The log server cannot be told to stay on loopback, and the API server reads the files.
        processes.start("airflow-scheduler", [*AIRFLOW, "scheduler", "--skip-serve-logs"])

    def _start_mlflow(self, processes: "Processes") -> None:
        """Serves the store that `evenhand run` writes to, so both show the same runs."""
        processes.start(
            "mlflow",
            [
                *(*MLFLOW, "server", "--host", HOST, "--port", str(self.mlflow_port)),
                *("--workers", "1", "--no-serve-artifacts", "--app-name", "basic-auth"),
                *("--default-artifact-root", artifact_root(local_home()).as_uri()),
            ],
            MLFLOW_BACKEND_STORE_URI=os.environ.get("MLFLOW_TRACKING_URI")
            or home_store_uri(local_home()),
            MLFLOW_AUTH_CONFIG_PATH=str(self._write_mlflow_login()),
            MLFLOW_FLASK_SERVER_SECRET_KEY=secrets.token_hex(),
            MLFLOW_ENABLE_AI_GATEWAY="false",
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        )

    def _write_mlflow_login(self) -> Path:
        """Writes the settings that give MLflow the login of Airflow's admin, and returns them."""
        password = json.loads(self.password_file.read_text()).get("admin", "")
        if len(password) < MIN_PASSWORD_LENGTH:
            raise InputError(
                f"MLflow shares the login of Airflow's admin, whose password in "
                f"{self.password_file} needs {MIN_PASSWORD_LENGTH} characters or more."
            )
        settings, logins = self.home / "mlflow-login.ini", self.home / "mlflow-logins.db"
        text = (
            "[mlflow]\n"
            "default_permission = NO_PERMISSIONS\n"
            f"database_uri = {sqlite_uri(self.home, logins.name)}\n"
            "admin_username = admin\n"
            f"admin_password = {password}\n"
            # A page makes dozens of requests, and each would hash the password again.
            "auth_cache_ttl_seconds = 60\n"
        ).replace("%", "%%")
        settings.touch(mode=0o600)
        if settings.read_text() != text:
            # MLflow reads the password only when it has no admin yet.
            logins.unlink(missing_ok=True)
            settings.write_text(text)
        return settings

    def _airflow_is_ready(self) -> bool:
        health = json.loads(_http_get(self.airflow_port, AIRFLOW_HEALTH) or "{}")
        parts = ("metadatabase", "scheduler", "dag_processor")
        return all(health.get(part, {}).get("status") == "healthy" for part in parts)


def _http_get(port: int, path: str) -> bytes | None:
    try:
        with closing(http.client.HTTPConnection(HOST, port, timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read() if response.status == 200 else None
    except (OSError, http.client.HTTPException):
        return None


def _require_free_port(port: int, option: str) -> None:
    with socket.socket() as probe:
        # As the servers do, so that connections left over from their last run do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise InputError(
                f"Port {port} cannot be used ({error.strerror}): choose another with {option}."
            ) from None


# What the local Airflow is given beyond its settings


def pools(tasks: int) -> dict[str, dict[str, Any]]:
    """Returns the pools that limit how many tasks run at once, for `airflow pools import`.

    Airflow's own limit, `parallelism`, would not do. Its local executor queues the tasks in the
    order in which they are ready, so a night would wait behind a trial. A pool makes them wait in
    the scheduler, which heeds their priority.
    """
    return {
        "default_pool": {"slots": tasks, "description": "Set by `evenhand up --tasks`"},
        OPERATIONS_POOL: {
            "slots": 1,
            "description": "Rollbacks and deliveries, which wait for no run",
        },
    }


def task_policy(task: Any) -> None:
    """Airflow's cluster policy, which it applies to each task of each DAG that it parses."""
    if task.task_type in ("RollbackOperator", "DeliverOperator"):
        task.pool = OPERATIONS_POOL


def lock_at_savepoints(engine: Any) -> None:
    """Lets Airflow create a backfill on SQLite while its scheduler is writing.

    Airflow opens a savepoint, reads, and then writes. SQLite never waits for a lock on behalf of a
    transaction that has already read, so the request would fail, and its clean-up would crash the
    scheduler. `engine` is an engine of SQLAlchemy, or that class for all of them.
    """
    from sqlalchemy import Connection, event

    @event.listens_for(engine, "savepoint")
    def take_the_write_lock(connection: Connection, name: str | None) -> None:
        driver = connection.connection.driver_connection
        if connection.dialect.name == "sqlite" and driver and not driver.in_transaction:
            connection.exec_driver_sql("BEGIN IMMEDIATE")


# Child processes


class Processes:
    """Named child processes, which end with the block. Each writes to `<name>.log` in `logs`."""

    def __init__(self, logs: Path, environment: Mapping[str, str]) -> None:
        self.logs, self.environment = logs, environment
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self.logs.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        # A second Ctrl-C must not leave half of them running.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        tree = self._process_tree()
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        while any(map(_is_alive, tree)) and time.monotonic() < deadline:
            time.sleep(0.2)
        for process in tree + self._process_tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for child in self.running.values():
            child.wait()
        signal.signal(signal.SIGINT, handler)

    def start(self, name: str, command: Sequence[str], **variables: str) -> None:
        with (self.logs / f"{name}.log").open("ab") as log:
            self.running[name] = subprocess.Popen(
                command,
                env={**self.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def run(self, name: str, command: Sequence[str]) -> None:
        """Starts a command and waits for it to succeed."""
        self.start(name, command)
        if self.running[name].wait():
            raise EvenhandError(f"{name} failed; its reason is in {self.logs / name}.log.")
        del self.running[name]

    def wait_until(self, is_ready: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not is_ready():
            self.check()
            if time.monotonic() > deadline:
                raise EvenhandError(f"{what} did not come up; the logs are in {self.logs}.")
            time.sleep(1)

    def check(self) -> None:
        """Raises if one of the processes has ended."""
        for name, child in self.running.items():
            if child.poll() is not None:
                raise EvenhandError(f"{name} stopped; its reason is in {self.logs / name}.log.")

    def _process_tree(self) -> list[psutil.Process]:
        """Returns the processes and their descendants. A process group would miss the tasks."""
        tree = []
        for child in self.running.values():
            with suppress(psutil.NoSuchProcess):
                if child.poll() is None:
                    parent = psutil.Process(child.pid)
                    tree += [parent, *parent.children(recursive=True)]
        return tree


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
