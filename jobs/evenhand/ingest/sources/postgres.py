"""Reads those columns of a PostgreSQL table that Spark's JDBC source gets wrong.

It fails on a `NaN` in a `numeric` and on an `infinity` in a time. Spark 3.5 also takes a
`timestamptz` for a time without a zone, and sends conditions on such times unquoted. So these
columns are fetched as text and cast by Spark, which makes null of what it cannot hold.
"""

from collections.abc import Mapping

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from evenhand.spark.parquet import quoted

# Spark's type for each of those. Without one, it is the one that Spark itself has chosen.
CAST_TO = {
    "numeric": None,
    "date": "date",
    "timestamp without time zone": "timestamp_ntz",
    "timestamp with time zone": "timestamp",
    "time without time zone": "string",
    "time with time zone": "string",
    "money": "string",
}
# A column of a domain has the type that the domain is built on.
COLUMN_TYPES = """
    SELECT attname::text, format_type(coalesce(nullif(typbasetype, 0), atttypid), NULL) AS type
    FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
    WHERE attrelid = '{table}'::regclass AND attnum > 0
"""


def read_table(
    spark: SparkSession, options: Mapping[str, str]
) -> tuple[DataFrame, dict[str, Column]]:
    """Returns the table, and by name the text behind each column that was cast.

    A condition that compares such text with a constant is left to PostgreSQL, which evaluates it
    in the column's own type, and can use an index.
    """

    def load(**changed: str) -> DataFrame:
        return spark.read.format("jdbc").options(**{**options, **changed}).load()

    usual = dict(load().dtypes)
    query = COLUMN_TYPES.format(table=options["dbtable"].replace("'", "''"))
    casts = {}
    for name, own_type in load(dbtable=f"({query}) AS columns").collect():
        if (element := own_type.removesuffix("[]")) in CAST_TO:
            target = CAST_TO[element] or usual[name].replace("array<", "").replace(">", "")
            casts[name] = target + own_type.removeprefix(element)
    stored = load(customSchema=", ".join(f"{quoted(name)} string" for name in casts))
    texts = {name: stored[quoted(name)] for name in casts}
    frame = stored.withColumns({name: _cast(name, casts[name]) for name in casts})
    return frame, texts


def _cast(name: str, target: str) -> Column:
    if (element := target.removesuffix("[]")) == target:
        return F.expr(f"try_cast({quoted(name)} AS {target})")
    elements = f"""regexp_extract_all({quoted(name)}, '[^{{}},"]+', 0)"""
    return F.expr(f"transform({elements}, x -> try_cast(nullif(x, 'NULL') AS {element}))")
