"""A Spark standalone cluster and an S3 server, each on loopback with a folder of its own."""

import json
import os
import secrets
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from pyarrow import fs

from tests.support.ports import free_port, listens

HOST = "127.0.0.1"
# All that the servers get of our environment. The last keeps AWS's clients to the given endpoint.
BARE = {name: os.environ[name] for name in ("JAVA_HOME",) if name in os.environ} | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "SPARK_LOCAL_IP": HOST,
    "AWS_EC2_METADATA_DISABLED": "true",
}


def start_s3(processes, folder):
    """Returns the variables that lead to it. It has the bucket `shop`."""
    weed = shutil.which("weed") or pytest.skip("SeaweedFS's weed is not on PATH")
    folder.mkdir()
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    identity = {"name": "shop", "credentials": [{"accessKey": key, "secretKey": secret}]}
    config = folder / "s3.json"
    config.write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    options = ports | {
        "ip": HOST,
        "dir": folder,
        "s3.config": config,
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": "50MiB",
        "volume.preStopSeconds": 0,
        "filer.localSocket": folder / "filer",
        "s3.localSocket": folder / "s3",
    }
    processes.start("s3", [weed, "server", "-s3", *(f"-{k}={v}" for k, v in options.items())])
    processes.wait_until(lambda: listens(ports["s3.port"]), "SeaweedFS")
    endpoint = f"http://{HOST}:{ports['s3.port']}"
    store = fs.S3FileSystem(
        access_key=key,
        secret_key=secret,
        endpoint_override=endpoint,
        region="us-east-1",
        allow_bucket_creation=True,
    )
    store.create_dir("shop")
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
    }


class Cluster:
    def __init__(self, processes, folder, workers=3, memory="2g"):
        self.processes, port, self.ui = processes, free_port(), free_port()
        self.url = f"spark://{HOST}:{port}"
        self._start("master", "master.Master", "--port", port, "--webui-port", self.ui)
        processes.wait_until(lambda: listens(self.ui), "The master")
        for name in (f"worker-{number + 1}" for number in range(workers)):
            self._start(
                name,
                "worker.Worker",
                *("--webui-port", free_port(), "--cores", 1, "--memory", memory),
                *("--work-dir", folder / name, self.url),
                SPARK_LOCAL_DIRS=str(folder / f"{name}-scratch"),
            )
        processes.wait_until(lambda: self.status()["aliveworkers"] == workers, "The workers")

    def _start(self, name, role, *arguments, **variables):
        command = ["spark-class", f"org.apache.spark.deploy.{role}", "--host", HOST, *arguments]
        self.processes.start(name, list(map(str, command)), **variables)

    def status(self):
        return httpx.get(f"http://{HOST}:{self.ui}/json/", trust_env=False, timeout=60).json()

    def pid(self, name):
        return self.processes.running[name].pid


def kill_with_children(pid):
    """Returns the words of their command lines."""
    parent, words = psutil.Process(pid), []
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            words += process.cmdline()
            process.kill()
    return words
