"""What can be held of docker/ without an engine."""

import re

import yaml

from tests.support.airflow import CHECKOUT

COMPOSE = (CHECKOUT / "docker" / "compose.yaml").read_text()
SERVICES = yaml.safe_load(COMPOSE)["services"]


def test_ports_are_published_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}


def test_every_password_must_be_supplied():
    variables = [pair for s in SERVICES.values() for pair in s.get("environment", {}).items()]
    passwords = [value for name, value in variables if name.endswith("PASSWORD")]
    assert passwords
    assert all(re.fullmatch(r"\$\{\w+:\?.*\}", value) for value in passwords)
    assert not re.search(r"://\w+:\w+@", COMPOSE)


def test_every_lasting_service_has_a_health_check():
    assert [name for name, s in SERVICES.items() if "healthcheck" not in s] == ["airflow-init"]


def test_the_image_copies_only_what_the_build_is_given():
    lines = (CHECKOUT / "docker" / "Dockerfile").read_text().splitlines()
    copied = {path for line in lines if line.startswith("COPY") for path in line.split()[1:-1]}
    given = re.findall(r"(?m)^!(.*)", (CHECKOUT / "docker" / "Dockerfile.dockerignore").read_text())
    assert copied == set(given)
    assert all((CHECKOUT / path).exists() for path in copied)


def test_spark_workers_see_the_tables_that_the_driver_sees():
    needed = {x for x in SERVICES["airflow-scheduler"]["volumes"] if not x.startswith("airflow:")}
    assert set(SERVICES["spark-worker"]["volumes"]) == needed


def test_one_user_reads_and_writes_the_home_so_that_it_can_be_private():
    sharing = [s for s in SERVICES.values() if "evenhand:/state/evenhand" in s.get("volumes", [])]
    assert len(sharing) > 1
    assert {(s["image"], s.get("user")) for s in sharing} == {("evenhand:local", None)}
