"""Streams a version's lists into one file."""

import json
from collections.abc import Callable, Iterable
from posixpath import splitext

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from evenhand.errors import InputError
from evenhand.storage import Location

Batches = Iterable[pa.RecordBatch]
Writer = Callable[[Batches, pa.Schema, pa.NativeFile], None]

_STARTS_A_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"
_SIGNED_NUMBER = r"^[+-]\d+(\.\d+)?$"


def export(batches: Batches, schema: pa.Schema, target: Location) -> None:
    """Writes `target`, whole or not at all, in the format that its suffix names."""
    write = WRITERS.get(splitext(target.name)[1].lower())
    if write is None:
        raise InputError(f"{target.name} must end in .csv, .parquet or .jsonl.")
    try:
        with target.writing() as stream:
            write(batches, schema, stream)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {str(error).rpartition('] ')[2]}.") from None


def _write_parquet(batches: Batches, schema: pa.Schema, stream: pa.NativeFile) -> None:
    with pq.ParquetWriter(stream, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _write_csv(batches: Batches, schema: pa.Schema, stream: pa.NativeFile) -> None:
    options = csv.WriteOptions(quoting_header="none")
    with csv.CSVWriter(stream, schema, write_options=options) as writer:
        for batch in batches:
            writer.write_batch(
                pa.record_batch([_inert(column) for column in batch.columns], schema)
            )


def _inert(column: pa.Array) -> pa.Array:
    """Puts an apostrophe before text that a spreadsheet would run, as it does even in quotes."""
    if column.type != pa.string():
        return column
    is_formula = pc.and_not(
        pc.match_substring_regex(column, _STARTS_A_FORMULA),
        pc.match_substring_regex(column, _SIGNED_NUMBER),
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)


def _write_jsonl(batches: Batches, schema: pa.Schema, stream: pa.NativeFile) -> None:
    for batch in batches:
        fields = [
            pc.binary_join_element_wise(f'"{name}": ', json_values(batch[name]), "")
            for name in schema.names
        ]
        rows = pc.binary_join_element_wise(*fields, ", ").to_pylist()
        stream.write("".join(f"{{{row}}}\n" for row in rows).encode())


def json_values(column: pa.Array) -> pa.Array:
    """Each value as JSON writes it."""
    if column.type != pa.string() and not pa.types.is_dictionary(column.type):
        return column.cast(pa.string())
    distinct = column.dictionary_encode()
    quoted = [json.dumps(text) for text in distinct.dictionary.to_pylist()]
    return pa.array(quoted, pa.string()).take(distinct.indices).fill_null("null")


WRITERS: dict[str, Writer] = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".jsonl": _write_jsonl,
    ".ndjson": _write_jsonl,
}
