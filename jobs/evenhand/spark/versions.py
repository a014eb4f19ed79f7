from evenhand.spark.installation import Library, spark_in_use  # noqa: F401
