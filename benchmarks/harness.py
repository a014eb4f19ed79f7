"""Runs a contender in a process of its own, and measures its time and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

SAMPLE_SECONDS = 1.0


@dataclass(frozen=True)
class Measured:
    result: Any
    seconds: float
    peak_gb: float
    driver_gb: float


def real_data() -> Path:
    if "EVENHAND_TEST_DATA" not in os.environ:
        raise SystemExit("Set EVENHAND_TEST_DATA to the folder of real data.")
    return Path(os.environ["EVENHAND_TEST_DATA"]).resolve()


def measure(*arguments: str, python: str = sys.executable, **environment: str) -> Measured:
    """Runs Python with `arguments`. The result is the JSON that it prints.

    Memory is the proportional set size of all its processes together, so pages that forked workers
    share count once. The driver's is that of the Python process alone.
    """
    peak = driver_peak = 0
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as noise:
        started = time.perf_counter()
        process = psutil.Popen(
            [python, *arguments], stdout=output, stderr=noise, env=os.environ | environment
        )
        while True:
            with suppress(psutil.TimeoutExpired):
                status = process.wait(SAMPLE_SECONDS)
                break
            with suppress(psutil.Error):
                sizes = [each.memory_full_info().pss for each in (process, *process.children(True))]
                peak, driver_peak = max(peak, sum(sizes)), max(driver_peak, sizes[0])
        seconds = time.perf_counter() - started
        output.seek(0)
        noise.seek(0)
        if status:
            raise subprocess.SubprocessError(noise.read().decode()[-4000:])
        return Measured(json.load(output), seconds, peak / 1e9, driver_peak / 1e9)
