"""Writes a file again with only some of its records, or of the elements of their arrays."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evenhand.ingest.readers.base import Rows, TextReader
from evenhand.ingest.readers.column_names import normalised_name
from evenhand.ingest.readers.json_files import Number
from evenhand.ingest.readers.parquet import BLOCK_ROWS, ParquetReader
from evenhand.ingest.readers.tabular_file import TabularFile
from evenhand.storage import Location

Choices = Iterable[tuple[Rows, pa.Array]]

# Changes a record, given as Python's dictionaries and lists, in place.
Trim = Callable[[Any], object]

_KEEPING_DIGITS = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=Number)


def write_excerpt(
    table: TabularFile,
    columns: Sequence[str],
    keep: Callable[[Rows], pa.Array],
    target: Location,
    trim: Trim | None = None,
) -> None:
    """Writes the records of `table` that `keep` chooses to `target`, with all their columns.

    `keep` gets each block of `table.read(columns)` and returns a mask of its rows. A record that
    makes several rows stays if any of them does, and `trim` may then take the others out of it.
    Format, encoding and compression are the file's.
    """
    choices = ((rows, keep(rows).fill_null(False)) for rows in table.read(columns))
    reader = table.reader
    compression = table.file.compression if isinstance(reader, TextReader) else None
    target.parent.make_folder()
    with target.file_system.open_output_stream(target.path, compression=compression) as stream:
        if isinstance(reader, ParquetReader):
            _write_parquet(reader, choices, trim, stream)
        elif isinstance(reader, TextReader):
            _write_text(reader, choices, trim, stream)


def _shares_kept(rows: Rows, mask: pa.Array) -> np.ndarray:
    """For each record of the block, the share of its rows that are under the mask."""
    records = np.arange(len(rows)) if rows.records is None else rows.records
    return np.bincount(records, np.asarray(mask)) / np.bincount(records)


def _write_text(
    reader: TextReader, choices: Choices, trim: Trim | None, stream: pa.NativeFile
) -> None:
    encode = codecs.getincrementalencoder(reader.encoding)().encode
    stream.write(encode(reader.opening))
    is_empty = True
    for rows, mask in choices:
        if texts := (rows.originals or rows.content)(mask).to_pylist():
            if trim:
                shares = _shares_kept(rows, mask)
                for at in np.flatnonzero(shares[shares > 0] < 1):
                    texts[at] = trimmed_json(texts[at], trim)
            stream.write(encode(reader.between.join(texts if is_empty else ["", *texts])))
            is_empty = False
    is_closed = is_empty and reader.closing.isspace()
    stream.write(encode("" if is_closed else reader.closing, True))


def _write_parquet(
    reader: ParquetReader, choices: Choices, trim: Trim | None, stream: pa.NativeFile
) -> None:
    shares = np.concatenate([np.zeros(0), *(_shares_kept(*choice) for choice in choices)])
    with reader.open() as parquet:
        schema = pa.schema(
            field.with_type(pa.timestamp("us", "UTC"))
            if field.name in reader.instants and pa.types.is_timestamp(field.type)
            else field
            for field in parquet.schema_arrow
        )
        codec = parquet.metadata.row_group(0).column(0).compression if len(shares) else "NONE"
        with pq.ParquetWriter(
            stream,
            schema,
            compression={"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}.get(codec, codec),
            # A column that comes with a dictionary would keep the dropped records' values in it.
            use_dictionary=[own.name for own in schema if not pa.types.is_dictionary(own.type)],
            use_deprecated_int96_timestamps=any("." in name for name in reader.instants),
        ) as writer:
            for batch in parquet.iter_batches(BLOCK_ROWS, use_threads=False) if len(shares) else ():
                of_batch, shares = np.split(shares, [len(batch)])
                kept = batch.filter(of_batch > 0)
                partly = np.flatnonzero(of_batch[of_batch > 0] < 1)
                if trim and len(partly):
                    kept = _trimmed(kept, partly, trim)
                if len(kept):
                    writer.write_batch(kept.cast(schema))


def _trimmed(batch: pa.RecordBatch, positions: np.ndarray, trim: Trim) -> pa.RecordBatch:
    """The batch with `trim` applied to the records at those positions."""
    records = batch.take(positions).to_pylist()
    for record in records:
        trim(record)
    order = np.arange(len(batch))
    order[positions] = len(batch) + np.arange(len(positions))
    return pa.concat_batches([batch, pa.RecordBatch.from_pylist(records, batch.schema)]).take(order)


def remove_elements(
    column: str, is_unwanted: Callable[[Any], bool], value: Any, name: str = ""
) -> bool:
    """Removes from the arrays in `value` each element whose `column` holds an unwanted id.

    An array of the same length beside such an array, as `times` is beside `users`, loses the same
    positions. `name` is the dotted name of `value`. Returns whether all of `value` is unwanted.
    """
    fields = list(_fields(value, name))
    arrays = [field for _, field in fields if isinstance(field, list)]
    for own, field in fields:
        if not isinstance(field, list):
            if normalised_name(own) == normalised_name(column) and is_unwanted(field):
                return True
        elif normalised_name(column).startswith(normalised_name(own)):
            unwanted = [remove_elements(column, is_unwanted, element, own) for element in field]
            if unwanted and all(unwanted):
                return True
            for array in (array for array in arrays if len(array) == len(unwanted)):
                array[:] = [each for each, goes in zip(array, unwanted, strict=True) if not goes]
    return False


def trimmed_json(text: str, trim: Trim) -> str:
    """A JSON record after `trim`, on one line. Its numbers keep their digits."""
    record = _KEEPING_DIGITS.decode(text)
    trim(record)
    return _as_json(record)


def _fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The arrays and plain values within nested objects, by their dotted names."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields(inner, f"{name}.{key}")
    else:
        yield name, value


def _as_json(value: Any) -> str:
    match value:
        case Number():
            return value
        case dict():
            pairs = (f"{_as_json(key)}:{_as_json(inner)}" for key, inner in value.items())
            return "{" + ",".join(pairs) + "}"
        case list():
            return "[" + ",".join(map(_as_json, value)) + "]"
    return json.dumps(value)
