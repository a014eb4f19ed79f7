"""Check-in files through ingest, prepare, the models and the metrics, against known values."""

from benchmarks.place_tables import (
    COLUMNS,
    alone,
    blended,
    measure,
    prepared,
    reranked,
    study,
    tokyo,
)

REMEDIES = {"H": blended("PopGeoNN", 0.2), "RR": reranked("Pop")}
SEEDED = {"Rnd", "HKV"}

# The columns are P, nDCG, EPC, Gini, PopI, PopC, ExpP, ExpR, DistT, DistU and UC.
EXAMPLE = """
Pop      0.625 0.754446 0.5 0.65 0.416667 0.75 0.053684 0.049224 4.714163 15.438527 4
IB       0.666667 0.876977 0.611111 0.466667 0.35 0.722222 0.113956 0.002845 5.330175 15.438527 3
Skyline  0.75 1 0.625 0.466667 0.35 0.75 0.149034 0.010145 4.249950 9.607565 4
"""
TOKYO = """
Rnd      0.0014 0.0016 0.9935 0.5791 0.3413 0.7933 0.0001 0.0009 43.1883 42.1027 1905
Pop      0.0564 0.0694 0.6835 0.0015 0.0017 0.9789 0.1041 0.0956 24.1547 32.4041 1905
UB       0.0656 0.0796 0.7054 0.0024 0.0057 0.9731 0.0859 0.0777 27.0236 29.8894 1905
IB       0.0613 0.0751 0.7631 0.0189 0.0284 0.9380 0.0544 0.0477 25.1981 29.3114 1905
HKV      0.0567 0.0664 0.8270 0.0125 0.0143 0.9628 0.0216 0.0166 25.7279 25.4263 1905
PopGeoNN 0.0556 0.0710 0.7096 0.0110 0.0221 0.9591 0.0915 0.0836 24.8255 26.5924 1905
Skyline  0.7664 0.9996 0.9585 0.2759 0.1094 0.8654 0.0009 0.0001 15.6157 24.0338 1905
H        0.0620 0.0756 0.7486 0.0149 0.0251 0.9443 0.0616 0.0546 25.6335 29.2913 1905
RR       0.0596 0.0732 0.7150 0.0020 0.0021 0.9697 0.0787 0.0706 24.7655 30.1555 1905
"""
PETALING_JAYA = """
Rnd      0.0011 0.0013 0.9975 0.7069 0.4484 0.8414 0.0001 0.0023 33.0913 34.9453 2743
Pop      0.0601 0.0797 0.8318 0.0014 0.0016 0.8933 0.1766 0.1566 33.3534 35.2097 2743
UB       0.0591 0.0803 0.8615 0.0041 0.0103 0.8466 0.0914 0.0750 31.4381 28.7232 2486
IB       0.0459 0.0622 0.9212 0.1175 0.1110 0.8312 0.0283 0.0194 25.5441 25.9481 2486
HKV      0.0555 0.0782 0.9204 0.0111 0.0092 0.8046 0.0266 0.0157 21.2219 22.6917 2486
PopGeoNN 0.0583 0.0795 0.8484 0.0151 0.0373 0.8648 0.1396 0.1224 32.4494 28.0622 2743
Skyline  0.6494 0.9906 0.9717 0.2368 0.1123 0.8298 0.0029 0.0002 11.7194 17.4044 2726
H        0.0540 0.0712 0.8996 0.0885 0.0974 0.8421 0.0478 0.0364 28.2602 26.7659 2743
RR       0.0654 0.0855 0.8666 0.0031 0.0024 0.8504 0.0772 0.0608 28.7683 28.5388 2743
"""

VENUES = """\
venue_id,lat,lon,category
A,35.60,139.70,transport
B,35.62,139.72,food
C,35.65,139.70,transport
D,35.70,139.75,food
E,35.68,139.80,park
F,35.75,139.65,food
"""
VISITS = {"2024-01-01": ["AAB", "ABC", "ADEF", ""], "2024-01-02": ["CAD", "D", "C", "BE"]}


def differences(spark, run, text, digits):
    table = {name: values for name, *values in map(str.split, text.strip().splitlines())}
    rows = {}
    for name in table.keys() - {"Skyline"}:
        (rows[name],) = (REMEDIES.get(name) or alone(name)).values()
    metrics, found = measure(spark, run, rows), []
    for name, printed in table.items():
        for (column, key), value in zip(COLUMNS.items(), map(float, printed), strict=True):
            seeded = name in SEEDED and column != "UC"
            margin = max(0.1 * value, 0.001) if seeded else 0.5001 * 10**-digits
            if abs(metrics[name][key] - value) > margin:
                found.append(f"{name} {column}: {metrics[name][key]:.6f}, not {value}")
    return found


def counts(run):
    names = "prepared_events", "training_events", "training_users", "training_items"
    return [run.summary().counts[name] for name in names]


def test_the_worked_example(spark, tmp_path):
    lines = [
        f"{user},{venue},{day}T0{hour}:00:00Z"
        for day, users in VISITS.items()
        for user, venues in enumerate(users, 1)
        for hour, venue in enumerate(venues)
    ]
    (tmp_path / "checkins.csv").write_text("\n".join(["user_id,venue_id,timestamp", *lines, ""]))
    (tmp_path / "venues.csv").write_text(VENUES)
    run = prepared(spark, study(tmp_path, "prepare={}", "split.at=2024-01-02", "k=2"))
    assert differences(spark, run, EXAMPLE, digits=6) == []


def test_tokyo(spark, real_data):
    run = prepared(spark, tokyo(real_data))
    assert counts(run) == [307_322, 256_363, 2_173, 5_802]
    catalogue = run.test_fold.read_catalogue()
    assert catalogue.pop.sum() == 86_992
    assert list(catalogue.items["id"][catalogue.by_popularity[:5]]) == [
        "3",
        "32",
        "115",
        "19",
        "139",
    ]
    assert differences(spark, run, TOKYO, digits=4) == []


def test_petaling_jaya(spark, real_data):
    run = prepared(spark, study(real_data / "petaling-jaya"))
    assert counts(run) == [95_671, 76_536, 5_883, 3_747]
    assert run.test_fold.read_catalogue().pop.sum() == 57_531
    assert differences(spark, run, PETALING_JAYA, digits=4) == []
