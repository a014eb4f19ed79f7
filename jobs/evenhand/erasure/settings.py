"""Finds users' ids in a pipeline's settings, which every run records as they are."""

import re
from collections.abc import Iterable

from evenhand.publish.erasure.logs import id_pattern

_MAY_NAME_USERS = re.compile(r"source\.filter|validation\.checks\.\d+\.kwargs(?!\.m(in|ax)_value)")
# The number in `price < 10000` is no id, unlike that in `user <> 10000`.
_BOUND = re.compile(r"(?<!<)[<>]=?\s*[\d.]+")


def settings_naming_users(users: Iterable[str], settings: Iterable[tuple[str, str]]) -> list[str]:
    """Returns the keys, such as `source.filter`, whose values hold one of those ids."""
    ids = re.compile("|".join(map(id_pattern, users)) or "(?!)")
    return [
        key
        for key, value in settings
        if _MAY_NAME_USERS.match(key) and ids.search(_BOUND.sub("", value))
    ]
