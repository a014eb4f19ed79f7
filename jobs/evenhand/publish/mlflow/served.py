"""The registered model's code. It is copied into each model, and needs no Evenhand or Spark."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

# A whole number as pandas writes it in a column that has gaps, such as 17.0.
ID_WITH_DECIMALS = r"^(-?\d+)\.0+$"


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
        requested = model_input[[key]].dropna().drop_duplicates()
        # Evenhand can publish the log's 17.0 as 17, while callers go on sending what the log has.
        whole_ids = requested[key].astype(str).str.replace(ID_WITH_DECIMALS, r"\1", regex=True)
        is_requested = pc.field(key).isin(pa.array([*requested[key], *whole_ids], pa.string()))
        lists = pq.read_table(lists_folder, filters=is_requested)
        known = lists[key]
        if key == "user":
            known = pq.read_table(self.files["users"], columns=[key], filters=is_requested)[key]
        published_ids = requested[key].where(requested[key].isin(known.to_pylist()), whole_ids)
        if key == "user":
            visitors = published_ids[~published_ids.isin(known.to_pylist())].drop_duplicates()
            for_visitors = visitors.to_frame().merge(
                pq.read_table(visitors_file).to_pandas(), how="cross"
            )
            table = pa.Table.from_pandas(for_visitors, preserve_index=False)
            lists = pa.concat_tables([lists, table], promote_options="permissive")
        rows = lists.sort_by("rank").to_pandas().rename(columns={key: "published_id"})
        # Each row gets its id back as the caller wrote it.
        return requested.assign(published_id=published_ids).merge(rows).drop(columns="published_id")

    def _files_of(self, shelf: str | None) -> tuple[Path, Path]:
        """Returns the folder of a shelf's lists, and the file of its list for visitors."""
        if not shelf:
            return Path(self.files["lists"]), Path(self.files["visitors.parquet"])
        if "shelves" not in self.files:
            raise ValueError(f"There is no shelf {shelf!r}: this version has none.")
        folders = {folder.name: folder for folder in Path(self.files["shelves"]).iterdir()}
        if shelf not in folders:
            raise ValueError(f"There is no shelf {shelf!r}, only {', '.join(sorted(folders))}.")
        return folders[shelf] / "lists", folders[shelf] / "visitors.parquet"


set_model(PublishedLists())
