"""Searches for an id as an auditor would, knowing nothing of Evenhand's layouts."""

import gzip
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from psycopg import sql


def decoded(content):
    """A file's own bytes, followed by whatever it holds packed."""
    if content.startswith(b"\x1f\x8b"):
        return content + decoded(gzip.decompress(content))
    if content.startswith(b"\x28\xb5\x2f\xfd"):
        return content + decoded(pa.input_stream(pa.py_buffer(content), "zstd").read())
    if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
        return content + str(pq.read_table(pa.BufferReader(content)).to_pydict()).encode()
    return content


def files_under(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in sorted(Path(folder).rglob("*"))
        if path.is_file()
    }


def holders(folder, user):
    """The files that hold the id. Databases are read as bytes, free pages and all."""
    return [
        name
        for name, content in files_under(folder).items()
        if user in name or user.encode() in decoded(content)
    ]


def holding_tables(postgres, user):
    """The tables that hold the id, of which the planner's statistics are one."""
    own = postgres.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    everything = sql.SQL("SELECT row::text FROM {} AS row")
    return [
        name
        for (name,) in [*own, ("pg_stats",)]
        if user in str(postgres.query(everything.format(sql.Identifier(name))))
    ]
