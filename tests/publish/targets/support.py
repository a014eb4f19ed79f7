"""Versions with many users and a shelf, for delivering."""

import pyarrow as pa

from tests.support.publishing import write_files

USERS = [f"u{number}" for number in range(3_000)]


def write_lists(files, key, keys, item, part=0, **further):
    """Each key's list is `item` and `top`."""
    columns = {
        key: [each for each in keys for _ in range(2)],
        "item": [item, "top"] * len(keys),
        "rank": pa.array([1, 2] * len(keys), pa.int32()),
        "score": pa.array([0.5, 0.25] * len(keys), pa.float32()),
        "source": ["model"] * 2 * len(keys),
    }
    (files.lists / f"part-0000{part}.parquet").write_table(pa.table(columns | further))


def write_shop(files, item):
    write_files(files, item)
    for part in (0, 1):
        write_lists(files, "user", USERS[part::2], item, part)
    write_lists(files.shelf("similar"), "for_item", ["u1"], item)
