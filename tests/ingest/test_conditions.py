"""The SQL conditions, and the pinned events."""

import shutil

import pandas as pd
import pytest
from pyspark.sql import functions as F

from evenhand.cli.init import init
from evenhand.config.load import load_pipeline
from evenhand.errors import InputError
from evenhand.pipeline.run_input import source_of
from tests.ingest.support import HEADER, ingested, leniently, write

SHOP = (
    "user;item;time;Unit Price;cost;is_bot;Country",
    "a;22423;31.01.2024;0,5;0,25;false;DE",
    "b;POST;01.02.2024;10;9;true;FR",
    "c;007;02.02.2024;-1;2;false;",
    ";A;03.02.2024;;1;false;DE",
)


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("user is not null and `unit price` > 0", "ab"),
        ("coalesce(unit_price, 0) between 0.4 and 1 or unit_price * 2 in (-2)", "ac"),
        ("unit_price > cost and unit_price != ''", "ab"),
        ("item != 22423 and item not like '00%' and user is not null", "b"),
        ("time >= '2024-02-01' and day(time) < 3 and not is_bot", "c"),
        ("lower(country) in ('de', 'fr') and is_bot = false and length(user) > 0", "a"),
    ],
)
def test_the_filter_means_what_it_says(spark, tmp_path, condition, kept):
    result = ingested(write(tmp_path / "log.csv", *SHOP), {"filter": condition}, spark=spark)
    assert "".join(result.column("user")) == kept
    assert result.note.counts["filtered"] == 4 - len(kept)


def test_the_filter_hides_no_damage(spark, tmp_path):
    logs = write(tmp_path / "logs/a.csv", *SHOP, "d;A;03.02.2024;free;1;false;DE", "e;A").parent
    source = {"filter": "value > 0", "columns": {"value": "Unit Price"}}
    result = leniently(logs, source, spark=spark)
    assert result.note.counts == {"rows": 6, "events": 2, "filtered": 2, "rejected": 2, "later": 0}
    assert [row["content"][0] for row in result.rejected] == ["d", "e"]
    write(logs / "b.csv", "user,item,time", "u,A,2024-01-01")
    with pytest.raises(InputError, match=r"b\.csv has no column Unit Price"):
        leniently(logs, source, spark=spark)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("cost >", "source.filter is not a valid SQL condition: Syntax error"),
        ("lenght(user) > 0", "source.filter is not a valid SQL condition: .*lenght"),
        ("cost + 1", "source.filter is not a valid SQL condition"),
        ("count(*) > 1", "source.filter is not a valid SQL condition"),
        ("time > current_date() - 30", "prepare.window_days"),
        ("time > CURRENT_DATE - 30", "prepare.window_days"),
        ("Country = DE", r"no column DE \(source.filter\)"),
        ("cost > 100", "source.filter leaves no event of the 4 rows"),
        ("user rlike '('", "source.filter"),
        (r"Country like 'D\\E'", "not a valid SQL condition: The format is invalid"),
        ("to_date(Country, 'YYYY-MM') is null", "not a valid SQL condition: .*pattern"),
    ],
)
def test_mistakes_in_the_filter(spark, tmp_path, condition, message):
    with pytest.raises(InputError, match=message) as caught:
        ingested(write(tmp_path / "log.csv", *SHOP), {"filter": condition}, spark=spark)
    assert "\n" not in str(caught.value)


def test_dislikes_are_what_their_condition_says(spark, tmp_path):
    rows = ["a,buy,-1,5", "b,Refund,1,5", "c,buy,1,1", "d,buy,1,", "e,buy,1,ok", "NA,refund,1,ok"]
    header = "item,date,time,user,event,qty,stars"
    log = write(tmp_path / "log.csv", header, *(f"A,31.01.2024,10:00,{row}" for row in rows))
    source = {
        "columns": {"value": "qty", "type": "event"},
        "filter": "user != 'NA' and time > '2024-01-31 09:00' and date = '2024-01-31'",
        "dislikes": "lower(event) in ('refund') or stars < 2",
    }
    result = leniently(log, source, spark=spark)
    assert dict(result.column("user", "dislike")) == {"a": False, "b": True, "c": True, "d": False}
    assert [row["reason"] for row in result.rejected] == ["stars is not a number"]
    assert (result.note.counts["rows"], result.note.counts["filtered"]) == (6, 1)
    with pytest.raises(InputError, match=r"source\.dislikes is not a valid SQL condition"):
        leniently(log, source | {"dislikes": "lenght(event) > 1"}, spark=spark)


def test_what_init_proposes_is_valid_sql(spark, tmp_path):
    rows = [r"\N,A,1706695200,1,no", "1,A,0,1,no", "2,A,1706695200,-1,no", "3,A,1706695200,1,yes"]
    header = "user_id:token,item,timestamp,rating:float,Is Return"
    log = write(tmp_path / "log.csv", header, *rows, "4,A,1706695200,1,no")
    init([str(log)], to=tmp_path / "log.yaml")
    result = ingested(log, load_pipeline(tmp_path / "log.yaml").source.model_dump(), spark=spark)
    assert dict(result.column("user", "dislike")) == {"2": True, "3": True, "4": False}
    assert result.note.counts["filtered"] == 2


def test_a_changed_filter_takes_effect(spark, tmp_path):
    log = write(tmp_path / "log.csv", *SHOP[:4])
    assert ingested(log, spark=spark).column("user") == list("abc")
    assert ingested(log, {"filter": "country = 'FR'"}, spark=spark).column("user") == ["b"]


def test_events_end_with_the_runs_day_in_its_zone(spark, tmp_path):
    rows = ["007,A,2024-01-01 23:59:59.999", "7,A,2024-01-02 00:00:00"]
    log = write(tmp_path / "log.csv", HEADER, *rows)
    events = source_of(ingested(log, date="2024-01-01", timezone="Asia/Tokyo").run).events(spark)
    result = events.select("user", F.col("time").cast("string")).collect()
    assert list(map(tuple, result)) == [("007", "2024-01-01 14:59:59.999")]


def test_online_retail_night_by_night_equals_one_ingest(spark, real_data, tmp_path):
    init([str(real_data / "online-retail")], to=tmp_path / "shop.yaml")
    source = load_pipeline(tmp_path / "shop.yaml").source.model_dump(exclude={"path"})
    whole = ingested(real_data / "online-retail", source, spark=spark, name="whole")
    assert (whole.note.counts["rows"], whole.note.counts["events"]) == (541_909, 406_829)

    files, logs = sorted((real_data / "online-retail").iterdir()), tmp_path / "logs"
    late, corrected = files.pop(100), files[200]
    write(logs / corrected.name, *corrected.read_text().replace(".0,", "9,").splitlines()[:99])
    files.remove(corrected)
    for night in [files[:1], files[1:2], files[2:-2], [files[-2], late], [files[-1], corrected]]:
        for file in night:
            shutil.copyfile(file, logs / file.name)
        nightly = ingested(logs, source | {"changed_files": "replace"}, spark=spark)
    # The two new files, and what is left of the replaced one, whose events are counted.
    assert nightly.note.details["files_read"] == 3
    assert nightly.note.counts == whole.note.counts

    def events(result):
        frame = pd.read_parquet(result.parts)
        return frame.sort_values(list(frame.columns), ignore_index=True)

    pd.testing.assert_frame_equal(events(nightly), events(whole))
    result = events(whole)
    likes = result[~result["dislike"]].drop(columns=["title", "basket"])
    assert len(likes.drop(columns="price").drop_duplicates()) == 392_668
    assert "17850" in set(result["user"])
    assert "WHITE METAL LANTERN" in set(result["title"][result["item"] == "71053"])
