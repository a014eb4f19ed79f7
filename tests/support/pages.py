"""Reads a report as its reader sees it."""

import json
import re
from collections import defaultdict
from html.parser import HTMLParser

VOID_TAGS = {"meta", "link", "input", "br"}


def figures_in(text):
    return re.findall(r"[+−]?\d[\d,]*(?:\.\d+)?%?", text)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.attributes = html, set(), []
        self._open, self._texts = [], defaultdict(list)
        self.sections = []
        self.feed(html)
        self.text = self.part("")

    def part(self, name):
        """The text of the elements with this id or class."""
        return re.sub(r"\s+", " ", "".join(self._texts[name]))

    @property
    def lookup(self):
        return json.loads(re.search(r'id="lookup-data"[^>]*>(.*?)</script>', self.html)[1])

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs
        given = dict(attrs)
        if tag == "section":
            self.sections.append(given.get("id"))
        if tag not in VOID_TAGS:
            self._open.append((tag, given.get("id"), *(given.get("class") or "").split()))

    def handle_endtag(self, tag):
        if tag not in VOID_TAGS:
            self._open.pop()

    def handle_data(self, data):
        if not (self._open and self._open[-1][0] in ("script", "style")):
            for name in {"", *(name for element in self._open for name in element[1:])}:
                self._texts[name].append(data)
