"""The manual is true to the code: its reference, its links, its settings and its examples."""

import re
import sqlite3
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from docs import generate_reference
from evenhand.config.load import load_pipeline

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/*.md")]
GUIDES = ROOT / "docs" / "guides"


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    titles = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles}


def test_the_reference_is_what_the_settings_classes_say():
    assert generate_reference.PAGE.read_text() == generate_reference.page(), "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_settings_in_the_guides_are_accepted(tmp_path):
    (tmp_path / "shop_code.py").write_text((ROOT / "conf/own_code/shop_code.py").read_text())
    snippets = [block for page in GUIDES.glob("*.md") for block in code_blocks(page, "yaml")]
    assert snippets
    for snippet in snippets:
        settings = {"name": "shop", "source": {"path": "log.csv"}} | yaml.safe_load(snippet)
        (tmp_path / "shop.yaml").write_text(yaml.safe_dump(settings))
        assert load_pipeline(tmp_path / "shop.yaml").name == "shop"


def test_the_notebooks_first_example_runs(spark):
    names = {}
    exec(code_blocks(GUIDES / "notebooks.md", "python")[0], names)
    assert names["result"].lists.groupby("user").size().max() == 5
    assert {"knn", "fairer"} <= set(names["both"].metrics.index)


def test_the_classes_in_the_guide_pass_its_test(spark, tmp_path, monkeypatch):
    code = "\n".join(code_blocks(GUIDES / "own-code.md", "python"))
    (tmp_path / "guide_code.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    import_module("guide_code").test_the_contract(tmp_path)
    rows = sqlite3.connect(tmp_path / "lists.db").execute("select * from lists").fetchall()
    assert rows == [("ann", 1, "mug"), ("ann", 2, "tea"), ("bob", 1, "jug")]
