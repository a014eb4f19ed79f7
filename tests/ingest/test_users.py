"""Reading the users file, and the log's columns that describe users."""

import pandas as pd
import pytest

from evenhand.errors import InputError
from evenhand.ingest.readers.attributes import SEPARATOR
from evenhand.ingest.settings import UsersSettings
from evenhand.ingest.users import USER_ROWS
from evenhand.settings import validated
from tests.ingest.support import ingested, write, write_day
from tests.publish.erasure.support import ANN, invoke
from tests.support.id_search import holders
from tests.support.publishing import write_config


@pytest.fixture
def read(tmp_path):
    """Ingests a users file with these lines, and returns its rows and the stage's result."""
    log = write(tmp_path / "log.csv", "Buyer,sku,date", "17,A,2024-01-01", "18,A,2024-01-02")

    def rows_of(*lines, name="users.csv", spark=None, **settings):
        path = write(tmp_path / name, *lines) if lines else tmp_path / name
        done = ingested(log, users={"path": str(path), **settings}, spark=spark)
        rows = (done.run.work / USER_ROWS).read_table().to_pylist()
        return {x["id"]: x["cells"].split(SEPARATOR) for x in rows if x["id"]}, done.note

    return rows_of


CLEAN = {"17": ["France", "1234.5", "1980", "007"], "18": ["", "20", "", "NA"]}


@pytest.mark.parametrize(
    "lines",
    [
        ("user,country,spent,born,area", "17,France,1234.5,1980-02-03,007", "18,,20,,NA"),
        (
            *("Customers", "", "\ufeffID;country;spent;born;area"),
            *("17.0; France ;1.234,50;03.02.1980;007", ";;;;", "18.0;NULL;20,00;N/A;NA"),
        ),
        (
            "First Name,Email,buyer,country,Phone,spent,born,Address1,area",
            'Ann,a@b.c,17,France,555,"1,234.50",3 Feb 1980,Elm St,007',
            "Bob,b@b.c,18,nan,556,20.0,,Oak St,NA",
        ),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_attributes_and_nothing_personal(read, lines):
    rows, note = read(*lines)
    assert (rows, note.warnings) == (CLEAN, [])
    assert "users' attributes: country, spent, born, area" in note.recognised


def test_typed_columns_of_a_file_or_a_table_give_the_same(read, tmp_path, spark):
    columns = {"id": [17.0, 18.0], "country": ["France", None], "spent": [1234.5, 20]}
    table = pd.DataFrame(columns | {"born": pd.to_datetime(["1980-02-03", None])})
    table.assign(area=["007", "NA"]).to_parquet(tmp_path / "u.parquet", coerce_timestamps="us")
    assert read(name="u.parquet")[0] == CLEAN

    spark.read.parquet(str(tmp_path / "u.parquet")).createOrReplaceTempView("customers")
    log = write_day(tmp_path / "logs", 1, "17,A")
    run = ingested(log, users={"table": "customers"}, spark=spark).run
    rows = (run.work / USER_ROWS).read_table().to_pylist()
    assert {row["id"]: row["cells"].split(SEPARATOR) for row in rows} == CLEAN


def test_of_several_ids_the_one_that_holds_the_logs_users_is_taken(read):
    assert read("email,id,tier", "a@b.c,17,gold")[0] == {"17": ["gold"]}
    with pytest.raises(InputError, match=r"customer_id or id\. Set users\.columns\.user"):
        read("id,customer_id,tier", "17,18,gold")
    settings = {"columns": {"user": "ID"}, "attributes": ["Name"]}
    assert read("id,customer_id,name", "17,18,gold", **settings)[0] == {"17": ["gold"]}


@pytest.mark.parametrize(
    ("lines", "settings", "message"),
    [
        ((), {}, r"no file at .* \(users\.path\)"),
        (("user,tier",), {}, "has no rows"),
        (("ann@shop.example,gold", "bob@shop.example,tin"), {}, "looks like data"),
        (("user,name,email", "17,Ann,ann@shop.example"), {}, "no attributes besides"),
        (("user,tier", "17,a"), {"attributes": ["age"]}, r"no column age \(users\.attributes\)"),
        (("user,tier", "17,a"), {"attributes": ["User"]}, "holds the users' ids"),
        (("user,tier,Tier ", "17,a,b", *[",a,b"] * 11), {}, "11 of 12 rows .* user is empty"),
    ],
)
def test_an_unusable_file_is_explained_without_its_cells(read, lines, settings, message):
    with pytest.raises(InputError, match=message) as raised:
        read(*lines, **settings)
    assert "shop.example" not in str(raised.value)


def test_a_few_bad_rows_only_warn(read):
    rows, note = read("user,tier", "17,gold", "18,gold,tin")
    assert list(rows) == ["17"]
    assert "1 of 2 rows" in note.warnings[0]


def test_users_without_a_path_points_to_the_setting_for_the_log():
    with pytest.raises(InputError, match=r"source\.columns\.user_attributes"):
        validated(UsersSettings, {"attributes": ["Country"]}, "users")


def test_a_column_may_join_the_log_later_and_the_users_file_may_lie_beside_it(tmp_path):
    write_day(tmp_path / "logs", 1, "ann,A")
    write(tmp_path / "logs" / "2024-01-02.csv", "user,item,time,country", "ann,B,2024-01-02,Peru")
    users = {"path": str(write(tmp_path / "logs" / "users.csv", "user,tier", "ann,gold"))}
    done = ingested(tmp_path / "logs", {"columns": {"user_attributes": "Country"}}, users=users)
    assert sorted(done.column("item", "user_attributes")) == [("A", ""), ("B", "Peru")]


def test_forget_takes_the_attributes_and_later_runs_do_not_read_them_again(tmp_path, home):
    rows = f"{ANN},A,2024-01-01,Tuvalu", "bob,A,2024-01-01,Peru"
    log = write(tmp_path / "log.csv", "user,item,time,country", *rows)
    file = write(tmp_path / "users.csv", "user,faith", f"{ANN},Jainism", "bob,none", f"{ANN},x,y")
    source, users = {"columns": {"user_attributes": "country"}}, {"path": str(file)}

    def traces():
        return [bool(holders(home, text)) for text in (ANN, "Tuvalu", "Jainism")]

    ingested(log, source, name="shop", users=users)
    assert traces() == [True] * 3
    config = write_config(tmp_path, source={"path": str(log), **source}, users=users)
    assert invoke("forget", config, ANN).exit_code == 0
    assert traces() == [False] * 3
    later = ingested(log, source, name="shop", users=users)
    assert traces() == [False] * 3
    assert "bob" in (later.run.work / USER_ROWS).read_table()["id"].to_pylist()
