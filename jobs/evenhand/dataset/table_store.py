from evenhand.spark.parquet import FileTableStore, MemoryTableStore, TableStore  # noqa: F401
