"""A throw-away PostgreSQL on loopback. Import the `postgres` fixture to use it."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from evenhand.airflow.local import Processes
from tests.support.ports import free_port, listens


class Postgres:
    def __init__(self, folder):
        self.folder, self.port, self.password = folder, free_port(), secrets.token_hex(8)
        self.url = f"postgresql://shop:{self.password}@127.0.0.1:{self.port}/postgres"
        # PostgreSQL refuses to run as root.
        self.user = "postgres" if os.geteuid() == 0 else None
        (folder / "password").write_text(self.password)
        if self.user:
            shutil.chown(folder, self.user)
            shutil.chown(folder / "password", self.user)
        options = "-U shop --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        self._run("initdb", *options.split())

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "-l", "log", "-o", options)

    def stop(self):
        if (self.folder / "data" / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "-m", "fast")

    def query(self, statement):
        with psycopg.connect(self.url) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    @contextmanager
    def behind_pgbouncer(self):
        """The address of a PgBouncer that gives each transaction the same one session."""
        program, port = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", free_port()
        (self.folder / "users").write_text(f'"shop" "{self.password}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {self.folder / 'users'}\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        as_user = ["--user", self.user] if self.user else []
        with Processes(self.folder / "logs", {}) as processes:
            processes.start("pgbouncer", [program, *as_user, str(self.folder / "pgbouncer.ini")])
            processes.wait_until(lambda: listens(port), "PgBouncer")
            yield self.url.replace(f":{self.port}/", f":{port}/")

    def _run(self, program, *arguments):
        found = max(Path("/usr/lib/postgresql").glob(f"*/bin/{program}"), default=program)
        command = [found, "-D", "data", *arguments]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, capture_output=True)


@pytest.fixture(scope="module")
def postgres():
    # Not under pytest's own folder, which the user postgres may not enter.
    with tempfile.TemporaryDirectory(prefix="evenhand-postgres-") as folder:
        server = Postgres(Path(folder))
        server.start()
        yield server
        server.stop()
