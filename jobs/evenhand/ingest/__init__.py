"""From a user's log and items file to checked events, and `init`'s proposal for reading them.

Start at `sources/base.py`. A source opens files with `readers/`, has `recognition/` complete its
settings into a `schema.py`, parses rows with `events.py`, and checks them with `validation/`. Files
are kept in the `archive/`. `items.py` reads the items file, and `settings.py` has all the settings.
"""
