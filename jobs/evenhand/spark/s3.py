"""Lets Hadoop and the executors reach S3 in the way that the driver does."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from evenhand.errors import EvenhandError
from evenhand.spark.versions import spark_in_use

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

VARIABLES = (
    "AWS_ENDPOINT_URL",
    "AWS_REGION",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
# What boto3 calls the roles that each machine or pod has of its own, and keeps renewing.
ROLES = ("iam-role", "container-role", "assume-role-with-web-identity")


def profile_credentials() -> dict[str, str]:
    """The keys of a profile or of a single sign-on, as variables: Hadoop knows of neither."""
    if "AWS_ACCESS_KEY_ID" in os.environ:
        return {}
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        found = boto3.Session().get_credentials()
        if found is None or found.method in ROLES:
            return {}
        keys = found.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise EvenhandError(f"AWS gave no keys for S3: {str(error).rstrip('.')}.") from None
    named = zip(VARIABLES[2:], (keys.access_key, keys.secret_key, keys.token), strict=True)
    return {name: value for name, value in named if value}


def share_access(spark: SparkSession) -> None:
    """Gives Hadoop and the executors the driver's endpoint and keys.

    The variables travel with each task, so they are on no command line and in no setting.
    Spark itself hands the keys to Hadoop. Without keys, each machine uses its own role.
    """
    given = {name: os.environ[name] for name in VARIABLES if os.environ.get(name)}
    spark.sparkContext.environment.update(given)
    # On AWS itself no region is set, since Hadoop then asks for that of each bucket.
    if endpoint := given.get("AWS_ENDPOINT_URL"):
        spark.conf.set("fs.s3a.endpoint", endpoint)
        spark.conf.set("fs.s3a.endpoint.region", given.get("AWS_REGION", "us-east-1"))
        spark.conf.set("fs.s3a.path.style.access", "true")
    kind = "Temporary" if "AWS_SESSION_TOKEN" in given else "Simple"
    with_keys = f"org.apache.hadoop.fs.s3a.{kind}AWSCredentialsProvider"
    key = "fs.s3a.aws.credentials.provider"
    if "AWS_ACCESS_KEY_ID" in given:
        spark.conf.set(key, with_keys)
    elif not spark.sparkContext.getConf().contains(f"spark.hadoop.{key}"):
        spark.conf.set(key, spark_in_use().aws_search)
