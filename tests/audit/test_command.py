"""`audit`, called in this process."""

import csv
import json
import re

import pytest
import web_stores
from audit_command import audit
from web_stores import INCIDENT

from retryledger import InvalidInput

WORST = "/v1/optimize?url=https://shop.example/"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    db = tmp_path_factory.mktemp("audit") / "incident.db"
    web_stores.import_log(INCIDENT, db)
    return lambda arguments, expect=0: audit(db, arguments, expect).stdout


def test_a_broken_quota_exits_1_in_every_form(run):
    assert "7 URLs went over the quota of 24/24h" in run("--quota 24/24h", expect=1)
    worst = json.loads(run("--quota 24/24h --json --top 0", expect=1))["over_quota"][0]
    assert (worst["url"], worst["peak"], worst["first"]) == (WORST, 412, "2025-03-04T00:52:01Z")
    rows = list(csv.DictReader(run("--quota 24/24h --csv", expect=1).splitlines()))
    assert (len(rows), rows[0]["peak"]) == (7, "412")
    assert "No URL went over" in run("--quota 412/24h")
    assert json.loads(run("--quota 412/24h --json"))["over_quota"] == []


def test_each_group_is_a_field_of_json_and_a_column_of_csv(run):
    wanted = {"day": "2025-03-04", "client": "203.0.113.7", "status": 500, "submissions": 412}
    (row,) = json.loads(run(f"--by day,client,status --url {WORST} --json"))["top"]
    assert wanted.items() <= row.items()
    (row,) = csv.DictReader(run(f"--by day,client,status --url {WORST} --csv").splitlines())
    assert row == {name: str(value) for name, value in wanted.items()} | {
        "failures": "412",
        "repeat_share": str(411 / 412),
    }


def test_a_series_in_time_is_whole_and_in_order(run):
    hours = [line[:20] for line in run("--by hour").splitlines() if line.startswith("2025")]
    logged = set(re.findall(r"2025(?:-03-04T|:)(\d\d)", INCIDENT.read_text()))
    assert len(hours) == len(logged) > 20
    assert hours == sorted(hours)
    assert "the largest 2 of 7" in run("--top 2")


def test_a_comparison_has_both_sides(run):
    found = json.loads(run("--compare 2025-03-04T12:00Z --json"))
    assert (found["before"]["submissions"], found["after"]["submissions"]) == (744, 731)
    assert ["before", "744", "64.5"] in [
        line.split()[:3] for line in run("--compare 2025-03-04T12:00Z").splitlines()
    ]
    assert "before" not in json.loads(run("--json"))


def test_loops_are_looked_for_among_the_filtered_submissions(run):
    found = json.loads(run(f"--url {WORST} --fail-on-loop --json", expect=1))
    assert ([loop["url"] for loop in found["loops"]], found["storms"]) == ([WORST], [])
    assert "Nothing matches" in run("--host elsewhere.example --fail-on-loop")


def test_a_repeated_filter_means_any_of_its_values(run):
    second = json.loads(run("--json"))["top"][1]["url"]
    assert json.loads(run(f"--url {WORST} --url {second} --json"))["submissions"] == 412 + 296
    (row,) = json.loads(run("--status 4xx --status 5xx --by route --by method --json"))["top"]
    assert (row["route"], row["method"], row["submissions"]) == ("/v1/optimize", "POST", 1475)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--rows --quota 1/1h", "alone"), ("--since 2025-03-04 --until 2025-03-04", "is empty")],
)
def test_a_question_with_no_sensible_answer_is_refused(run, arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        run(arguments)
