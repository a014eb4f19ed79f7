"""One self-contained HTML page for a run, a comparison or an audit.

Start with `content.py`, whose `Report` holds all that a page shows. `page.py` renders it with the
Jinja files in `templates/`. `pipeline/stages/report.py` fills it for a run.
"""
