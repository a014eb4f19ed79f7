"""Tables in and out of Spark."""

import re

import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from evenhand.storage import Location


def quoted(*parts: str) -> str:
    """A name as Spark's SQL must have it to stay a name."""
    return ".".join("`" + part.replace("`", "``") + "`" for part in parts)


def read_parquet(
    spark: SparkSession, *locations: Location, schema: str | StructType | None = None
) -> DataFrame:
    """Reads Parquet files. Giving the schema saves the Spark job that would infer it."""
    # Hadoop reads every path as a glob.
    paths = [re.sub(r"([\\*?\[\]{}])", r"\\\1", location.spark_uri) for location in locations]
    return (spark.read.schema(schema) if schema else spark.read).parquet(*paths)


def write_parquet(frame: DataFrame, location: Location) -> None:
    frame.write.mode("overwrite").parquet(location.spark_uri)


def from_pandas(spark: SparkSession, table: pd.DataFrame, schema: str) -> DataFrame:
    """Hands a table to Spark through Arrow, so that no use of it starts Python tasks."""
    option = "spark.sql.execution.arrow.pyspark.enabled"
    before = str(spark.conf.get(option))
    spark.conf.set(option, "true")
    try:
        return spark.createDataFrame(table, schema)
    finally:
        spark.conf.set(option, before)
