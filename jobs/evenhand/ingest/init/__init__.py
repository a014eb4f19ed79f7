"""The work of `evenhand init`: proposes a pipeline for a log, and writes its pipeline file.

Start at `proposal.py`. It adds what a large `sample.py` shows to what a run would recognise, and
`pipeline_file.py` turns the result into commented YAML.
"""
