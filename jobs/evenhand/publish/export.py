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
# A writer that has to change cells returns how many.
Writer = Callable[[Batches, pa.Schema, pa.NativeFile], int | None]

_STARTS_A_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"
_SIGNED_NUMBER = r"^[+-]\d+(\.\d+)?$"


def export(batches: Batches, schema: pa.Schema, file: Location) -> list[str]:
    """Streams lists into one file, whole or not at all, in the format that its suffix names.

    Returns:
        Notes for the user on anything that the file does not hold exactly as it was.
    """
    write = WRITERS.get(splitext(file.name)[1].lower())
    if write is None:
        raise InputError(f"{file.name} must end in .csv, .parquet or .jsonl.")
    try:
        with file.writing() as stream:
            changed_cells = write(batches, schema, stream)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {str(error).rpartition('] ')[2]}.") from None
    if not changed_cells:
        return []
    return [
        "Text that starts with =, +, - or @ got an apostrophe in front, so that a spreadsheet does "
        f"not run it as a formula. Cells changed: {changed_cells:,}. For the exact ids, export to "
        ".parquet or .jsonl."
    ]


def _write_parquet(batches: Batches, schema: pa.Schema, stream: pa.NativeFile) -> None:
    with pq.ParquetWriter(stream, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _write_csv(batches: Batches, schema: pa.Schema, stream: pa.NativeFile) -> int:
    """Puts an apostrophe before text that a spreadsheet would run, as it does even in quotes."""
    options, changed_cells = csv.WriteOptions(quoting_header="none"), 0
    with csv.CSVWriter(stream, schema, write_options=options) as writer:
        for batch in batches:
            columns = batch.columns
            for position, column in enumerate(columns):
                if column.type == pa.string() and (is_formula := _is_formula(column)).true_count:
                    quoted = pc.binary_join_element_wise("'", column, "")
                    columns[position] = pc.if_else(is_formula, quoted, column)
                    changed_cells += is_formula.true_count
            writer.write_batch(pa.record_batch(columns, schema))
    return changed_cells


def _is_formula(texts: pa.Array) -> pa.BooleanArray:
    return pc.and_not(
        pc.match_substring_regex(texts, _STARTS_A_FORMULA),
        pc.match_substring_regex(texts, _SIGNED_NUMBER),
    )


def _write_jsonl(batches: Batches, schema: pa.Schema, stream: pa.NativeFile) -> None:
    for batch in batches:
        fields = [
            pc.binary_join_element_wise(f'"{name}": ', json_values(batch[name]), "")
            for name in schema.names
        ]
        rows = pc.binary_join_element_wise(*fields, ", ").to_pylist()
        stream.write("".join(f"{{{row}}}\n" for row in rows).encode())


def json_values(column: pa.Array) -> pa.Array:
    """Returns each value as JSON text."""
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
