"""Keeps a few servers running together, and leaves nothing of them behind."""

import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from evenhand.errors import EvenhandError, InputError

HOST = "127.0.0.1"
START_SECONDS = 600
STOP_SECONDS = 15


def require_free(port: int, option: str) -> None:
    with socket.socket() as probe:
        # As the servers do, so that connections left over from their last run do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise InputError(
                f"Port {port} cannot be used ({error.strerror}): choose another with {option}."
            ) from None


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
        family = self._family()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        while any(map(_is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.2)
        for process in family + self._family():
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
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            self.check()
            if time.monotonic() > deadline:
                raise EvenhandError(f"{what} did not come up; the logs are in {self.logs}.")
            time.sleep(1)

    def check(self) -> None:
        for name, child in self.running.items():
            if child.poll() is not None:
                raise EvenhandError(f"{name} stopped; its reason is in {self.logs / name}.log.")

    def _family(self) -> list[psutil.Process]:
        """The processes and their descendants. A process group would miss Airflow's tasks."""
        family = []
        for child in self.running.values():
            with suppress(psutil.NoSuchProcess):
                if child.poll() is None:
                    parent = psutil.Process(child.pid)
                    family += [parent, *parent.children(recursive=True)]
        return family


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
