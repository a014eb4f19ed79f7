"""A throw-away Redis on loopback."""

import json
import secrets
import shutil

import pytest
import redis

from evenhand.airflow.local import Processes
from tests.support.ports import free_port, listens


@pytest.fixture(scope="module")
def redis_server(tmp_path_factory):
    """Its address. The password is in a file, so that no command line shows it."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    assert program, "install Redis or Valkey"
    folder, port, password = tmp_path_factory.mktemp("redis"), free_port(), secrets.token_hex(8)
    settings = f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\ndir "{folder}"\n'
    (folder / "redis.conf").write_text(settings)
    with Processes(folder / "logs", {}) as processes:
        processes.start("redis", [program, str(folder / "redis.conf")])
        processes.wait_until(lambda: listens(port), "Redis")
        yield f"redis://:{password}@127.0.0.1:{port}/0"


@pytest.fixture
def site(redis_server, monkeypatch):
    """A client of an empty Redis, which delivery finds through the environment."""
    monkeypatch.setenv("EVENHAND_REDIS_URL", redis_server)
    with redis.Redis.from_url(redis_server, decode_responses=True) as client:
        client.flushall()
        yield client
        client.config_set("maxmemory", 0)


def items_of(site, field, key="shop:lists"):
    value = site.hget(key, field)
    return value and json.loads(value)["items"]
