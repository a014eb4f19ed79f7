"""Another team's DAG in Airflow, which waits on the lists and notes each event that it gets."""

import json
import os
from pathlib import Path

from airflow.sdk import DAG, task

from evenhand.airflow.dags import published_lists

with DAG("follower", schedule=[published_lists("shop")], is_paused_upon_creation=False):

    @task
    def note(triggering_asset_events=None):
        with Path(os.environ["FOLLOWER_FILE"]).open("a") as file:
            for events in triggering_asset_events.values():
                file.writelines(json.dumps(event.extra) + "\n" for event in events)

    note()
