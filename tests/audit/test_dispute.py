"""Our count beside the other side's, days in their time zone, and the rows behind a total."""

import asyncio
import csv
import json
import random
import tracemalloc
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import httpx
import pytest
import web_stores
from aiohttp import web
from audit_command import audit
from guard_loops import Clock
from web_stores import SECRET_URLS

from retryledger import AsyncLedger, Config, Kind, Ledger, Select
from retryledger.adapters.store.queries import scopes
from retryledger.services.auditing import rows as service
from retryledger.testing import Harness

URL = "https://api.example/orders"


def serve_every_sort(server):
    async def hop(request):
        left = int(request.path.rpartition("/")[2])
        return web.Response(status=307, headers={"Location": f"/hop/{left - 1}" if left else "/ok"})

    async def accept(request):
        return web.Response(status=202, headers={"Location": "/status"})

    async def status(request):
        return web.Response(status=202 if server.counts()["/status"] < 3 else 200)

    async def digest(request):
        challenge = {"WWW-Authenticate": 'Digest realm="r", nonce="n", qop="auth"'}
        is_signed = "Authorization" in request.headers
        return web.Response() if is_signed else web.Response(status=401, headers=challenge)

    server.routes |= {"hop": hop, "accept": accept, "status": status, "digest": digest, "gone": 404}


class NoToken(httpx.Auth):
    def auth_flow(self, request):
        raise RuntimeError("the token server is down")
        yield request


def test_a_workers_requests_are_those_that_the_server_counted(shared_db, server):
    serve_every_sort(server)
    kinds = {
        "slow": Kind(poll="location", policy={"poll_min": 0.01, "poll_max": 0.02}),
        "default": Kind(follow_redirects=True),
        "digest": Kind(auth=httpx.DigestAuth("us", "pw")),
        "no-token": Kind(auth=NoToken(), policy={"max_attempts": 1, "free_resends": 0}),
        "no-key": Kind(sign=lambda job: None, policy={"max_attempts": 1, "free_resends": 0}),
    }
    with Ledger(shared_db, config=Config(kinds=kinds, policy={"max_attempts": 1})) as ledger:
        for kind in ("no-token", "no-key"):
            ledger.enqueue(server.url(f"/{kind}"), kind=kind, json={})
        ledger.work(once=True)
        ledger.cancel(Select())
        assert (ledger.audit().submissions, ledger.audit().urls, server.seen) == (0, 0, [])

        ledger.enqueue_many(server.url(path) for path in ("/ok", "/gone", "/hop/2"))
        ledger.enqueue(server.url("/accept"), kind="slow", json={}, tag="leaving")
        ledger.enqueue(server.url("/digest"), kind="digest")
        ledger.work(drain=True)

        def answers():
            found = [ledger.audit(by=by) for by in ("url", "day", "outcome")]
            assert {sum(group.requests for group in each.top) for each in found} == {
                found[0].requests
            }
            assert ledger.verify() == {}
            (same,) = {(f.requests, f.submissions, f.polls, f.redirects, f.resends) for f in found}
            return same

        assert answers() == (len(server.seen), 5, 3, 3, 1)
        further = ("polls", "redirects", "resends")
        assert sum(1 + sum(map(row.get, further)) for row in ledger.audit_rows()) == 12
        assert (
            "12 requests in all, with 3 polls, 3 redirect hops, 1 auth" in audit(shared_db).stdout
        )
        ledger.purge(older_than="0s")
        assert answers() == (12, 5, 3, 3, 1)
        assert ledger.audit(outcome="http_4xx").requests == 1
        ledger.purge(Select(tag="leaving"))
        assert answers() == (8, 4, 0, 3, 1)


def test_a_guards_requests_are_those_that_the_server_counted(shared_db, server):
    serve_every_sort(server)
    with Ledger(shared_db, clock=(clock := Clock())) as ledger:
        with ledger.guard(httpx.Client(trust_env=False, follow_redirects=True)) as client:
            for number in range(300):
                client.get(server.url(f"/users/{number}"))
            for _ in range(30):
                client.get(server.url("/ok"))
            client.get(server.url("/hop/2"))
            client.post(server.url("/gone"))
            client.get(server.url("/digest"), auth=httpx.DigestAuth("us", "pw"))
        found = ledger.audit(by="route")
        assert found.requests == len(server.seen) == len(list(ledger.audit_rows())) == 337
        assert (found.top[0].route, found.top[0].submissions) == (server.url("/users/{id}"), 300)
        assert ledger.audit(method="POST", status="4xx").requests == 1
        sites = ledger.audit(by="site").top
        assert [group.submissions for group in sites] == [300, 30, 4, 2, 1]
        for site in (sites[1].site, sites[1].site.rpartition("/")[2]):
            assert [group.url for group in ledger.audit(site=site).top] == [server.url("/ok")]
        assert ledger.audit(site=sites[1].site[1:]).submissions == 0

        # Calls to many URLs are no repeats, and no URL that they may have had is denied.
        assert found.folded > 200
        assert found.top[0].repeat_share == ledger.audit(prefix="/users/").repeat_share == 0
        assert ledger.audit().repeat_share == found.repeat_share == pytest.approx(31 / 337)
        assert [over.url for over in ledger.audit(quota="24/1h").over_quota] == [server.url("/ok")]
        for hidden in ({"url": server.url("/users/299")}, {"prefix": "/users/29"}):
            assert f"only under {server.url('/users/{id}')}" in ledger.audit(**hidden).notes[0]
        assert ledger.audit(prefix="/users").notes == ledger.audit(route="/ok").notes == ()

        clock.wait(2 * 86_400)
        ledger.purge(older_than="0s")
        assert ledger.audit(host="127.0.0.1").requests == 337
        assert f"only under {server.url('/*')}" in ledger.audit(prefix="/users").notes[0]


def test_what_never_arrived_and_what_may_not_have_are_told_apart(shared_db):
    replies = [httpx.ConnectError("refused"), httpx.ReadTimeout("slow"), 200]
    with Harness(replies, db=shared_db) as harness:
        ledger = harness.ledger
        ledger.enqueue(URL)
        harness.run("1h")
        for _ in range(2):
            for found in (ledger.audit(), ledger.audit(by="day")):
                counts = found.submissions, found.unreached, found.unanswered
                assert (counts, found.requests, found.top[0].requests) == ((3, 1, 1), 2, 2)
            ledger.purge(older_than="0s")
        assert ledger.verify() == {}
    assert "2 requests in all, without 1 that got no connection" in audit(shared_db).stdout


@pytest.fixture
def year(shared_db, tmp_path):
    """Requests at random, and every ten minutes through two changes of the clocks."""
    pick, start = random.Random(1), datetime(2025, 1, 1, tzinfo=UTC)
    times = [start + timedelta(seconds=pick.randrange(365 * 86_400)) for _ in range(150)]
    for day in (datetime(2025, 3, 29, tzinfo=UTC), datetime(2025, 10, 25, tzinfo=UTC)):
        times += [day + timedelta(minutes=10 * step) for step in range(3 * 144)]
    lines = ({"time": at.isoformat(), "url": URL, "status": 200} for at in sorted(times))
    (tmp_path / "a.log").write_text("".join(json.dumps(line) + "\n" for line in lines))
    web_stores.import_log(tmp_path / "a.log", shared_db)
    with Ledger(shared_db) as ledger:
        yield ledger, times


def test_days_and_hours_follow_the_zones_clocks(year, shared_db):
    ledger, times = year
    for name in ("Europe/Paris", "America/St_Johns", "Asia/Kathmandu", "Pacific/Auckland"):
        local = [at.astimezone(ZoneInfo(name)) for at in times]
        days = ledger.audit(by="day", timezone=name, top=999).top
        assert {g.day: g.submissions for g in days} == Counter(at.date() for at in local)
        hours = ledger.audit(by="hour", timezone=name, top=999).top
        assert {g.hour.isoformat(): g.submissions for g in hours} == Counter(
            at.replace(minute=0, second=0).isoformat() for at in local
        )

    by_offset = ledger.audit(by="day", timezone="+05:45").top
    assert by_offset == ledger.audit(by="day", timezone="Asia/Kathmandu").top

    long_day = {
        "since": date(2025, 10, 26),
        "until": date(2025, 10, 27),
        "timezone": "Europe/Paris",
    }
    rows = [row["at"] for row in ledger.audit_rows(**long_day)]
    assert (rows[0].isoformat(), rows[-1] - rows[0]) == (
        "2025-10-26T00:00:00+02:00",
        timedelta(hours=24, minutes=50),
    )
    assert ledger.submissions(**long_day)["at"].dt.day().unique().to_list() == [26]
    asked = "--since 2025-10-26 --until 2025-10-27 --timezone Europe/Paris --by hour"
    printed = audit(shared_db, asked).stdout
    assert printed.startswith(f"{len(rows)} submissions")
    assert "from 2025-10-26 00:00:00 CEST up to 2025-10-27 00:00:00 CET" in printed
    assert 0 < printed.index("T02:00:00+02:00") < printed.index("T02:00:00+01:00")


def test_purged_days_are_not_passed_off_as_another_zones(year, shared_db):
    ledger, times = year
    in_utc = ledger.audit(by="day").top
    ledger.purge(older_than="0s")
    assert ledger.audit(by="day", timezone="Africa/Abidjan").top == in_utc
    found = ledger.audit(by="day", timezone="Europe/Paris")
    assert (found.submissions, found.top) == (len(times), ())
    assert "have no day in Europe/Paris, so they are in the totals but in no" in found.notes[0]
    part = ledger.audit(since=date(2025, 10, 26), timezone="Europe/Paris")
    assert "could not be placed" in part.notes[0]
    rows = audit(shared_db, "--rows")
    assert (rows.stdout.count("\n"), "this list does not cover them" in rows.stderr) == (1, True)


def test_the_rows_are_those_behind_the_total_and_users_text_stays_text(
    shared_db, tmp_path, monkeypatch
):
    monkeypatch.setattr(service, "_PAGE", 7)
    monkeypatch.setattr(scopes, "FEW", 30)  # so that both ways to read them run
    users = ['=HYPERLINK("x")', "+1", 'a,"b"\n@c', "Zoë"]
    jobs = [{"url": f"{URL}/{n}", "remote_user": user} for n, user in enumerate(users)]
    log = web_stores.write_loops(
        tmp_path / "a.log", [*jobs, {"url": SECRET_URLS[0]}], statuses=(200, 503)
    )
    web_stores.import_log(log, shared_db)
    for filters, total in (
        ("", 50),
        ("--status 5xx --prefix /orders", 20),
        ("--user +1 --status 200", 5),
    ):
        assert json.loads(audit(shared_db, f"{filters} --json").stdout)["submissions"] == total
        lines = audit(shared_db, f"{filters} --rows --json").stdout.splitlines()
        rows = list(map(json.loads, lines))
        assert len({row["line"] for row in rows}) == len(rows) == total
        assert [row["at"] for row in rows] == sorted(row["at"] for row in rows)
    text = audit(shared_db, "--rows").stdout
    assert {row["user"] for row in csv.DictReader(text.splitlines())} == {
        *("'" + user for user in users[:2]),
        *('a,"b"\\n@c', "Zoë", ""),
    }
    assert not [secret for secret in web_stores.SECRETS if secret in text]
    assert len(audit(shared_db, f"--rows --url {SECRET_URLS[0]}").stdout.splitlines()) == 11


def test_rows_take_constant_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_PAGE", 50)
    log = web_stores.write_loops(tmp_path / "a.log", [{"url": URL}], times=3000)
    web_stores.import_log(log, tmp_path / "l.db")

    def peak(until):
        tracemalloc.start()
        try:
            rows = sum(1 for _ in ledger.audit_rows(until=until))
            return rows, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with Ledger(tmp_path / "l.db") as ledger:
        few, small = peak(datetime(2030, 1, 1, 5, tzinfo=UTC))
        many, large = min(peak(None) for _ in range(3))  # other threads' memory is traced too
    assert (few, many) == (300, 3000)
    assert large < 2 * small


def test_an_async_ledger_streams_rows_too(tmp_path):
    with Harness(db=tmp_path / "l.db") as harness:
        harness.ledger.enqueue(URL)
        harness.run()

    async def urls():
        async with AsyncLedger(tmp_path / "l.db") as ledger:
            return [row["url"] async for row in ledger.audit_rows(status="2xx")]

    assert asyncio.run(urls()) == [URL]
