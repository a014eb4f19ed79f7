"""`evenhand compare`: measures a grid of models and re-ranking chains, and picks among them.

Start with `running.py`. `points.py` has the grid and the rule for picking, `findings.py` what was
found, and `recording.py` writes the report and logs to MLflow.
"""
