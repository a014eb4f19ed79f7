"""Records runs in MLflow, and registers each published version as a model.

Start with `client.py`, which opens a pipeline's experiment. `runs.py` logs runs, `registry.py`
registers models, and `states.py` keeps both true to what has become of each version. `backend.py`
says which MLflow store is used, and `served.py` is the code of the registered model.

MLflow takes seconds to import, so these modules import it only when they first use it.
"""
