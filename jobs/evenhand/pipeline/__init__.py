"""Takes a run through its stages, from ingest to live.

Start at `night.py`, which shows a whole night. Each stage is a file in `stages/`. `run.py` says
what a run is and where its work goes, and `results.py` what each stage reports. `compare.py` runs
the first stages and then compares recipes, in place of publishing one.
"""
