"""The rules that lists obey, one class each.

Start with `base.py`, which shows what a rule can do, and `settings.py`, which gives each rule its
key in the pipeline file. The rules that forbid items are in `filters.py`, and the merchandising
rules (caps, pins, boosts and new items) have a file each. `apply.py` applies them all.
"""
