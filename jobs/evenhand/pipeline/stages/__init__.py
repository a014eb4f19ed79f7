"""The stages of a run, one file each. `pipeline/night.py` calls them in order.

A stage is a function `stage(spark, run)` that reads what earlier stages wrote to the run's work
folder, writes its own work there, and returns a `StageResult`. Running it again replaces its work.
"""
