"""The registered model's code. It is copied into each model, and needs no Evenhand or Spark."""

from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class PublishedLists(PythonModel):
    """Gives each user's published list, and the visitors' list for an id that it does not know."""

    def load_context(self, context: Any) -> None:
        self.files = context.artifacts

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        asked = model_input[["user"]].dropna().drop_duplicates()
        wanted = pc.field("user").isin(pa.array(asked["user"], pa.string()))
        lists = pq.read_table(self.files["lists"], filters=wanted).to_pandas()
        known = pq.read_table(self.files["users"], columns=["user"], filters=wanted)["user"]
        visitors = asked[~asked["user"].isin(known.to_pylist())].merge(
            pq.read_table(self.files["visitors.parquet"]).to_pandas(), how="cross"
        )
        return asked.merge(pd.concat([lists, visitors]).sort_values("rank", kind="stable"))


set_model(PublishedLists())
