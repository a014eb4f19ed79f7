"""Reads tables from files as people save them. Nothing here needs Spark."""
