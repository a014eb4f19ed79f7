"""The registered model's code. It is copied into each model, and needs no Evenhand or Spark."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class PublishedLists(PythonModel):
    """Gives each user's published list, and the visitors' list for an id that it does not know.

    With the parameter `shelf` it gives that shelf's lists, for users, items or a column's values.
    """

    def load_context(self, context: Any) -> None:
        self.files = context.artifacts

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        lists_folder, visitors_file = self._files_of((params or {}).get("shelf"))
        key = pq.ParquetDataset(lists_folder).schema.names[0]
        if key not in model_input:
            raise ValueError(f"These lists are looked up by the column {key}.")
        asked = model_input[[key]].dropna().drop_duplicates()
        wanted = pc.field(key).isin(pa.array(asked[key], pa.string()))
        lists = pq.read_table(lists_folder, filters=wanted)
        if key == "user":
            known = pq.read_table(self.files["users"], columns=[key], filters=wanted)[key]
            visitors = asked[~asked[key].isin(known.to_pylist())].merge(
                pq.read_table(visitors_file).to_pandas(), how="cross"
            )
            for_visitors = pa.Table.from_pandas(visitors, preserve_index=False)
            lists = pa.concat_tables([lists, for_visitors], promote_options="permissive")
        return asked.merge(lists.sort_by("rank").to_pandas())

    def _files_of(self, shelf: str | None) -> tuple[Path, Path]:
        if not shelf:
            return Path(self.files["lists"]), Path(self.files["visitors.parquet"])
        if "shelves" not in self.files:
            raise ValueError(f"There is no shelf {shelf!r}: this version has none.")
        folders = {folder.name: folder for folder in Path(self.files["shelves"]).iterdir()}
        if shelf not in folders:
            raise ValueError(f"There is no shelf {shelf!r}, only {', '.join(sorted(folders))}.")
        return folders[shelf] / "lists", folders[shelf] / "visitors.parquet"


set_model(PublishedLists())
