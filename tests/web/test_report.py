import re

import pytest
from web_browser import PHONE, overflow
from web_client import words
from web_stores import INCIDENT, LOOPING, MARKUP, SECRETS, busy, hostile, hostile_log, write_loops

from retryledger import Ledger


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.html"


def drawn(plot):
    """The submissions in a plot, by its columns' own tooltips."""
    return sum(int(t.rpartition(" ")[2]) for t in plot.locator("rect title").all_text_contents())


def test_the_incident_is_told_in_one_file_that_fetches_nothing(quick_cli, report, page):
    found = quick_cli.json("replay", INCIDENT, "--html", report)
    page.goto(report.as_uri())
    assert page.inner_text("h1") == "7 loops made all 1,475 submissions"
    assert page.locator(".tile b").all_inner_texts() == ["1,475", "1,475", "98.6%", "nothing"]
    assert drawn(page.locator("#activity")) == 1475
    for card, loop in zip(page.locator(".loop").all(), found["loops"], strict=True):
        observed, simulated = card.locator("svg").all()
        assert card.locator("h3 .url").inner_text() == loop["url"]
        assert (drawn(observed), drawn(simulated)) == (loop["submissions"], loop["simulated"])
        assert all(each["evidence"] in card.inner_text() for each in loop["findings"])
    assert page.fetched == [report.as_uri()]
    page.set_viewport_size(PHONE)
    assert overflow(page) == 0


def test_outcomes_differ_in_colour_and_the_cost_stands_beside_the_saving(quick_cli, report, page):
    statuses = [500] * 5 + [429] * 5 + [200]
    log = write_loops(quick_cli.folder / "a.log", [{"url": "/a"}], times=11, statuses=statuses)
    (quick_cli.folder / "brief.toml").write_text("[policy]\nmax_attempts = 2\n")
    quick_cli("replay", log, "--html", report, "--policy", quick_cli.folder / "brief.toml")
    page.goto(report.as_uri())
    fills = "rects => rects.map(rect => getComputedStyle(rect).fill)"
    assert len(set(page.locator("#activity rect[class]").evaluate_all(fills))) == 3
    assert "1 given up" in page.locator(".tile").last.inner_text()


def test_a_policy_that_sends_more_is_not_called_a_saving(quick_cli, report):
    log = write_loops(quick_cli.folder / "a.log", [{"url": "/a"}])
    eager = quick_cli.folder / "eager.toml"
    eager.write_text('[policy]\npreset = "rapidload-legacy"\nbase_delay = "5s"\n')
    quick_cli("replay", log, "--policy", eager, "--html", report)
    assert "The policy adds" in words(report.read_text())


def test_a_url_in_another_script_is_shown_in_its_own_letters(quick_cli, report):
    log = write_loops(quick_cli.folder / "a.log", [{"url": "/%D0%B7%D0%B0%D0%BA%D0%B0%D0%B7"}])
    quick_cli("replay", log, "--html", report)
    assert "/заказ" in report.read_text()
    assert "%D0" not in report.read_text()


def test_a_report_has_one_total(quick_cli, report):
    quick_cli("replay", INCIDENT, "--html", report)
    assert words(report.read_text()).count("in place of") == 1


def test_a_healthy_log_says_so(quick_cli, report):
    log = write_loops(quick_cli.folder / "a.log", [{"url": "/a"}], times=1, statuses=[200])
    quick_cli("replay", log, "--html", report, "--fail-on-loop")
    assert words(report.read_text()).startswith("No loops in 1 submission")


def test_an_empty_store_gives_a_report(quick_cli, report, page):
    Ledger(quick_cli.db).close()
    assert quick_cli.json("audit", "--html", report)["submissions"] == 0
    page.goto(report.as_uri())
    assert page.inner_text("h1") == "No submissions"


def test_an_audit_reports_the_stores_loops_and_never_its_password(any_cli, report):
    busy(any_cli.db).ledger.close()
    assert "loops" not in any_cli.json("audit", "--html", report)
    text = words(report.read_text())
    assert text.startswith("1 loop made 24 of 32 submissions")
    assert LOOPING in text
    assert "s3cret" not in report.read_text()
    assert not re.search(r"\b(job|id) [0-9a-f]{32}", text)
    any_cli("audit", "--html", report, "--since", "2030-01-01T00:40:00Z")
    assert "No loops in 4 submissions" in words(report.read_text())
    assert "from 2030-01-01 00:40:00 UTC are counted" in words(report.read_text())


@pytest.fixture(params=["replay", "audit"])
def hostile_report(request, quick_cli, report):
    if request.param == "replay":
        quick_cli(
            "replay", hostile_log(quick_cli.folder / "<i>.log"), "--html", report, "--show-secrets"
        )
    else:
        hostile(quick_cli.db).ledger.close()
        quick_cli("replay", hostile_log(quick_cli.folder / "<i>.log"), "--db", quick_cli.db)
        quick_cli("audit", "--html", report)
    return report


def test_hostile_text_stays_text_and_secrets_stay_out(hostile_report, page):
    page.goto(hostile_report.as_uri())
    assert page.locator("script, img, i, #planted").count() == 0
    assert MARKUP[:25] in page.inner_text("main")
    source = hostile_report.read_text()
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", source)
    assert not [secret for secret in SECRETS if secret in source]
    assert len(set(page.locator("#busiest .url", has_text="token=***").all_inner_texts())) == 2
    page.set_viewport_size(PHONE)
    assert overflow(page) == 0


def test_hundreds_of_loops_stay_under_two_megabytes_and_are_all_counted(quick_cli, report):
    padding = "'" * 1500
    jobs = [{"url": f"/{padding}{n}", "client": f"c{padding}"} for n in range(400)]
    log = write_loops(quick_cli.folder / "a.log", jobs, statuses=(500, 429, 403, 499))
    quick_cli("replay", log, "--html", report, "--top", 100_000)
    source = report.read_text()
    assert len(source.encode()) < 2_000_000
    said = re.search(
        r"only the (\d+) largest .*? next (\d+) .*?here\.(?: The last (\d+))?", words(source)
    )
    with_timeline, listed, left_out = (int(count or 0) for count in said.groups())
    assert with_timeline == source.count('class="card loop"') > 10
    assert listed == source.count('data-label="simulated"')
    assert with_timeline + listed + left_out == 400


def test_a_report_never_replaces_its_source(quick_cli):
    log = write_loops(quick_cli.folder / "a.log", [{"url": "/a"}])
    quick_cli("replay", log, "--db", quick_cli.db)
    assert "overwrite" in quick_cli("replay", log, "--html", "./a.log", expect=2).stderr
    assert (
        "overwrite"
        in quick_cli("replay", log, "--db", quick_cli.db, "--html", quick_cli.db, expect=2).stderr
    )
    assert "overwrite" in quick_cli("audit", "--html", "ledger.db", expect=2).stderr
    assert (
        quick_cli.json("replay", log)["submissions"] == quick_cli.json("audit")["submissions"] == 10
    )


@pytest.mark.parametrize("path", [".", "missing/report.html"])
def test_a_place_that_cannot_be_written_is_one_message(quick_cli, path):
    assert "folder" in quick_cli("replay", INCIDENT, "--html", path, expect=2).stderr
