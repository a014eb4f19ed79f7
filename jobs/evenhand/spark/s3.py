from evenhand.spark.conf import profile_credentials  # noqa: F401
