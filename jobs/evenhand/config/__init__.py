"""The pipeline file: its top level in `pipeline.py`, and reading it in `load.py`.

The settings of most sections live in the package that uses them, such as `source` in
`ingest/settings.py`. Checking a file imports no heavy library, so Airflow parses its DAGs quickly.
"""
