import asyncio
import re
import threading
from pathlib import Path

import pytest
import web_stores
from servers import Postgres, postgres_bin
from starlette.applications import Starlette
from starlette.routing import Mount
from web_client import crawl, fetch, links, read
from web_stores import BROKEN, DOWN, GONE, HEALTHY, INCIDENT, LIMITED, LOOPING, SECRET_URLS, SECRETS

from retryledger import AsyncLedger, Config, Ledger
from retryledger.testing import Harness
from retryledger.web import dashboard

PAGES = ("/", "/hosts", "/kinds", "/jobs", "/urls", "/loops", "/circuits", "/metrics")


def job_page(harness, url):
    return read(harness.ledger, f"/jobs/{harness.ledger.job(url).id}")


def test_every_store_shows_its_states_loops_circuits_and_busiest_urls(shared_db):
    with web_stores.busy(shared_db) as harness:
        text = read(harness.ledger)
        assert "queued 1 submitting 0 deferred 3 succeeded 1 failed 1" in text
        assert "Submissions 32 of 6 URLs Repeat share 81.2%" in text
        assert "Current loops 1 " in text
        assert f"{LOOPING} no backoff 1 h 14 min ago 24" in text
        assert "Open circuits 2 " in text
        assert "every job for down.example" in text
        assert f"{BROKEN} timeout was failure 3 of 3" in text
        assert f"Failures {LOOPING} 24 24" in text
        assert GONE in read(harness.ledger, "/jobs", q="EXAMPLE/go")
        assert "s3cret" not in "".join(crawl(dashboard(harness.ledger)).values())


@pytest.mark.parametrize(
    ("url", "why"),
    [
        (LOOPING, "the budget of 24 submissions in 24 h is used up. Budget used 24 of 24"),
        (LIMITED, "Retry-After asked for 1 d. Budget used 1 of 24"),
        (BROKEN, "Its circuit is open until"),
        (DOWN, "The circuit of its host, down.example, is open until"),
        (GONE, "Given up: http_4xx is not retried"),
    ],
)
def test_a_job_says_why_it_waits(busy, url, why):
    assert why in job_page(busy, url)


def test_jobs_that_wait_on_a_key_lead_to_the_one_that_holds_them_up(shared_db):
    with Harness([503], db=shared_db) as harness:
        ledger = harness.ledger
        first, second, _ = (
            ledger.enqueue(f"{DOWN}/{n}", ordering_key="order-42").job for n in range(3)
        )
        ledger.enqueue(HEALTHY)
        harness.run()
        for path in ("/", "/circuits"):
            assert re.search(rf"order-42 {first.url} .* queued 2", read(ledger, path))
        listed = read(ledger, "/jobs", line="order-42")
        assert (listed.count(f"waits for job {first.id[:8]}"), HEALTHY in listed) == (2, False)
        assert f"../jobs/{first.id}" in links(
            fetch(dashboard(ledger), f"/jobs/{second.id[:8]}").text
        )


def test_a_loop_in_a_logs_messages_is_shown_and_counts_as_no_request(tmp_path):
    line = "2030-01-01 00:{:02}:00,000 ERROR sync: Connection refused by the API, retrying\n"
    (tmp_path / "app.log").write_text("".join(map(line.format, range(40))))
    for replace in (False, True):
        web_stores.import_log(tmp_path / "app.log", tmp_path / "l.db", replace=replace)
    with Ledger(tmp_path / "l.db") as ledger:
        assert ledger.audit().submissions == ledger.audit(by="day").submissions == 0
        assert "(in messages)" in read(ledger, day="last")
        assert "Connection refused by the API" in read(ledger, "/loops", day="last")
        crawl(dashboard(ledger), "/?day=last")
        assert ledger.verify() == {}


def test_a_job_shows_its_handlers():
    config = Config(kinds={"feed": {"handlers": ["builtins:repr"]}})
    with Harness(config=config) as harness:
        harness.ledger.enqueue(HEALTHY, kind="feed")
        harness.run()
        assert re.search(r"Handlers .*repr \w+ 1", job_page(harness, HEALTHY))


def test_paging_reaches_every_attempt_episode_and_event_once():
    with Harness([500]) as harness:
        id = harness.ledger.enqueue(LOOPING).job.id
        for _ in range(12):
            harness.run("4h")
            harness.ledger.retry(id)
        job, app = harness.ledger.job(id), dashboard(harness.ledger)
        for name, count in (("attempts", 36), ("episodes", 12), ("events", job.version)):
            numbers = []
            for number in range(1, 6):
                text = fetch(app, f"/jobs/{id}?{name}={number}").text
                section = text.partition(f'id="{name}"')[2].partition("<h2")[0]
                numbers += map(int, re.findall(r'<td class="n soft">(\d+)', section))
            assert numbers == list(range(count, 0, -1))


def test_paging_keeps_the_search_and_lists_each_job_once(shared_db):
    with Ledger(shared_db) as ledger:
        wanted = ledger.enqueue_many(f"https://a.example/wanted/{n}" for n in range(120))
        ledger.enqueue("https://a.example/other")
        app, query, found = dashboard(ledger), "?q=wanted", []
        while query:
            text = fetch(app, f"/jobs{query}").text
            found.append([link[7:] for link in links(text) if link.startswith("./jobs/")])
            query = links(text)[-1] if 'rel="next"' in text else None
        assert [len(page) for page in found] == [50, 50, 20]
        assert {id for page in found for id in page} == {receipt.job.id for receipt in wanted}


def test_search_takes_an_id_a_key_or_literal_text(busy):
    def found(**query):
        return re.findall(r"https://\S+", read(busy.ledger, "/jobs", **query))

    busy.ledger.enqueue("https://shop.example/café")
    assert found(q=busy.ledger.job(GONE).id) == [GONE]
    assert found(q="nightly") == [HEALTHY]
    assert found(q="café") == ["https://shop.example/café"]
    assert found(q="shop.example", state="failed") == [GONE]
    assert found(kind="feed") == [BROKEN]
    assert found(q="shop_example") == found(q="shop%gone") == found(q="#") == []


def test_an_exact_match_comes_first_and_each_page_gives_the_total(shared_db, tmp_path):
    with Harness(db=shared_db) as harness:
        ledger, exact = harness.ledger, "https://a.example/item/1"
        id = ledger.enqueue(exact).job.id
        harness.run("1m")
        ledger.enqueue_many(f"{exact}{number}" for number in range(60))
        for typed in (exact, "a.example/item/1", id[:8]):
            found = links(fetch(dashboard(ledger), "/jobs", params={"q": typed}).text)
            assert next(link for link in found if "jobs/" in link) == f"./jobs/{id}"
        assert "51 to 61 of 61" in read(ledger, "/jobs", q=exact, page=2)
        log = web_stores.write_loops(tmp_path / "a.log", [{"url": exact[:-1]}])
        web_stores.import_log(log, shared_db)
        assert re.findall(r"https://\S+", read(ledger, "/jobs", q=exact[:-1]))[0] == exact[:-1]


@pytest.mark.parametrize("stored", ["пример.example", "xn--e1afmkfd.example"])
def test_a_url_is_found_by_its_own_letters(shared_db, stored):
    with Ledger(shared_db) as ledger:
        ledger.enqueue(f"https://{stored}/Новости")
        for typed in ("новости", "пример.example", "https://пример.example/Новости"):
            assert "https://пример.example/Новости" in read(ledger, "/jobs", q=typed), typed


def test_a_budget_is_shown_as_it_was_in_force_or_as_not_known(tmp_path):
    config = Config(kinds={"free": {"policy": {"budget": False}}})
    with Harness(config=config, db=tmp_path / "l.db") as harness:
        sent = harness.ledger.enqueue(HEALTHY, kind="free").job.id
        harness.run()
        unsent = harness.ledger.enqueue(GONE, kind="free").job.id
    with Ledger(tmp_path / "l.db") as ledger:
        assert "Budget none" in read(ledger, f"/jobs/{sent}")
        assert "Budget not known" in read(ledger, f"/jobs/{unsent}")


def test_a_pasted_secret_url_finds_its_own_job_and_is_not_echoed(hostile):
    text = fetch(dashboard(hostile.ledger), "/jobs", params={"q": SECRET_URLS[0]}).text
    job = hostile.ledger.job(SECRET_URLS[0])
    assert [link for link in links(text) if "jobs/" in link] == [f"./jobs/{job.id}"]
    assert not [secret for secret in SECRETS if secret in text]


def test_no_page_holds_a_secret_a_payload_a_reply_or_a_control_code(shared_db, tmp_path):
    with web_stores.hostile(shared_db) as harness:
        web_stores.import_log(web_stores.hostile_log(tmp_path / "a.log"), shared_db)
        app = dashboard(harness.ledger)
        pages = crawl(app) | {"metrics": fetch(app, "/metrics").text}
    assert sum("/jobs/" in url for url in pages) == 6
    everything = "".join([*pages, *pages.values()])
    assert not [secret for secret in SECRETS if secret in everything]
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", everything)


def test_a_very_long_url_leads_to_its_job():
    with Harness() as harness:
        id = harness.ledger.enqueue(f"https://a.example/{'x' * 370}?token=1&{'y' * 3000}").job.id
        harness.run()
        app = dashboard(harness.ledger)
        link = next(link for link in links(fetch(app, "/urls").text) if "url=" in link)
        assert fetch(app, link[1:]).headers["location"] == f"jobs/{id}"


def test_yesterdays_loop_is_not_current_but_can_still_be_seen(tmp_path):
    web_stores.import_log(INCIDENT, tmp_path / "l.db")
    with Ledger(tmp_path / "l.db") as ledger:
        assert "Current loops 0 " in read(ledger)
        assert "7 loops in the 24 hours to 2025-03-04 23:37:01" in read(
            ledger, "/loops", day="last"
        )
        assert "In imported logs" in read(ledger, "/jobs", q="/cart/")


def test_looking_changes_nothing(busy, tmp_path):
    busy.ledger.export(tmp_path / "before")
    crawl(dashboard(busy.ledger))
    busy.ledger.export(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_every_link_stays_under_the_prefix_it_is_mounted_at(busy):
    pages = crawl(Starlette(routes=[Mount("/ops/retries", dashboard(busy.ledger))]), "/ops/retries")
    assert len(pages) > 20
    assert all(url.startswith("http://localhost/ops/retries") for url in pages)


def test_the_manuals_fastapi_example_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RETRYLEDGER_TOKEN", "letmein")
    manual, names = (Path(__file__).parents[2] / "docs/reference/dashboard.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], names)
    host = {"Host": "ops.example"}
    assert fetch(names["app"], "/retries/", headers=host).status_code == 401
    assert fetch(names["app"], "/retries/", headers=host, auth=("", "letmein")).status_code == 200
    asyncio.run(names["ledger"].close())


def test_an_async_ledger_is_opened_and_read_off_the_event_loop(tmp_path):
    threads, clock = set(), Harness().clock

    def watched_clock():
        threads.add(threading.current_thread())
        return clock()

    ledger = AsyncLedger(tmp_path / "l.db", clock=watched_clock)
    app = dashboard(ledger)
    assert not (tmp_path / "l.db").exists()
    assert {fetch(app, path).status_code for path in PAGES} == {200}
    assert threads
    assert threading.current_thread() not in threads
    asyncio.run(ledger.close())


@pytest.mark.parametrize("path", PAGES)
def test_an_unavailable_store_is_a_plain_503_until_it_is_back(tmp_path, path):
    ledger = AsyncLedger(tmp_path / "l.db", create=False)
    app = dashboard(ledger)
    reply = fetch(app, path)
    assert (reply.status_code, reply.text) == (503, "The store is unavailable.\n")
    Ledger(tmp_path / "l.db").close()
    assert fetch(app, path).status_code == 200
    asyncio.run(ledger.close())


def test_a_database_restart_is_survived_and_its_password_is_never_told(needs, caplog):
    needs(postgres_bin(), "PostgreSQL")
    postgres = Postgres("fsync=off")
    try:
        with Ledger(postgres.url()) as ledger:
            app = dashboard(ledger)
            postgres.stop()
            during = fetch(app)
            postgres.start()
            assert (during.status_code, during.text) == (503, "The store is unavailable.\n")
            assert fetch(app).status_code == 200
    finally:
        postgres.close()
    assert "decision=unavailable" in caplog.text
    assert Postgres.PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/jobs?state=lost", 400),
        ("/jobs?page=0", 400),
        ("/urls?page=" + "9" * 30, 400),
        ("/jobs?page=9999999", 200),
        ("/jobs?q=%00%ff&kind=%00&url=%00", 200),
        ("/jobs?url=%00", 200),
        ("/jobs?q=" + "%25" * 5000, 200),
        ("/jobs/%00", 404),
        ("/jobs/" + "0" * 32, 404),
        ("/elsewhere", 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_address_is_never_a_server_error(shared_db, path, status):
    with Ledger(shared_db) as ledger:
        assert fetch(dashboard(ledger), path).status_code == status
