"""`--help` is the reference of the commands."""

import re

import pytest
import typer
from typer.testing import CliRunner

from evenhand.cli.app import app
from evenhand.config.load import load_pipeline
from evenhand.errors import InputError


@pytest.mark.parametrize("model", ["auto", "als"])
def test_the_example_of_set_works_with_any_model(tmp_path, model):
    shown = CliRunner(env={"COLUMNS": "200"}).invoke(app, ["run", "--help"]).stdout
    (example,) = re.findall(r"as in (\S+=\S+)\.", shown)
    file = tmp_path / "shop.yaml"
    file.write_text(f"name: shop\nsource: {{path: log.csv}}\nmodel: {{type: {model}}}\n")
    assert load_pipeline(file, [example]) != load_pipeline(file)


@pytest.mark.parametrize("command", typer.main.get_command(app).commands.values(), ids=repr)
def test_every_option_has_help(command):
    assert [each.name for each in command.params if not each.help] == []


@pytest.mark.parametrize("option", ["--force", "--take-over"])
def test_an_option_that_says_it_publishes_is_refused_with_no_publish(option):
    ended = CliRunner().invoke(app, ["run", "shop.yaml", "--no-publish", option])
    assert isinstance(ended.exception, InputError)
    assert option in str(ended.exception)
