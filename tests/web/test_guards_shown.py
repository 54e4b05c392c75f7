"""What a guard lets through and holds shows in the pages, the SQL views and the command."""

import httpx
import web_stores
from audit_command import audit
from guard_loops import Clock, mocked, settings, until_held
from web_client import read

from retryledger import Ledger

GOOD, BAD = "https://api.example/good", "https://down.example/bad"


def test_the_pages_name_the_line_and_the_views_have_a_row_for_each_call(shared_db):
    with Ledger(shared_db, config=settings(), clock=(clock := Clock())) as ledger:
        client, _ = mocked(ledger, lambda request: 503 if request.url == BAD else 200)
        until_held(lambda: client.post(BAD), clock)
        for url in [GOOD] * 5 + [BAD] * 3:
            client.post(url)
        site = ledger.audit(by="site", url=GOOD).top[0].site
        assert ledger.audit(site=site).refused == 3
        for path in ("/", f"/jobs/{ledger.job(BAD).id}"):
            assert f"{site} calling {BAD} The request kept failing" in read(ledger, path)
        assert f"{site} now 0 5" in read(ledger, "/hosts", host="api.example")
        assert "Guard mode enforce" in read(ledger)
        assert f"guarded at {ledger.job(BAD).site}" in read(ledger, "/jobs")
        with web_stores.connected(shared_db) as sql:
            for total in (
                "count(*) FROM rl_view_submissions",
                "sum(submissions) FROM rl_view_daily",
            ):
                assert sql.execute(f"SELECT {total}").fetchone() == (13,)


def test_an_observing_guard_tells_how_many_held_calls_then_succeeded(tmp_path):
    with Ledger(tmp_path / "l.db", config=settings(), clock=(clock := Clock())) as ledger:
        client, sent = mocked(ledger, lambda _: 500 if len(sent) < 11 else 200, mode="observe")
        until_held(lambda: client.get(BAD), clock)
        for _ in range(5):
            client.get(BAD)
        ledger.audit()
        assert "observed only, so the calls went, and 3 succeeded" in read(ledger)
    assert "would have held 5 of them, of which 3 then succeeded" in audit(tmp_path / "l.db").stdout


def test_repeated_successes_are_named_with_their_line_and_the_setting(tmp_path):
    with Ledger(tmp_path / "l.db", clock=(clock := Clock())) as ledger:
        client = ledger.guard(
            httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))
        )
        for _ in range(200):
            client.post(GOOD, json={"page": 1})
            clock.wait(1)
        site = ledger.audit(by="site").top[0].site
    printed = audit(tmp_path / "l.db", "--loops").stdout.partition("Loop 1")[2]
    assert all(word in printed for word in (GOOD, "200 POST", site, "count_successes"))
