import re

import pytest
import web_stores
from processes import finish, until
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount
from web_browser import PHONE, overflow, serving, watched
from web_stores import HOOK, HOSTILE, INCIDENT, LOOPING, MARKUP, PAGE, SECRETS

from retryledger import Ledger, Select
from retryledger.web import dashboard

pytestmark = pytest.mark.slow

SECTIONS = ("", "hosts", "kinds", "jobs", "loops", "urls", "circuits")


@pytest.fixture
def outage(shared_db):
    """The ledger as a dashboard sees it that was not given the workers' configuration."""
    web_stores.import_log(INCIDENT, shared_db)
    with web_stores.outage(shared_db) as harness, Ledger(shared_db, clock=harness.clock) as ledger:
        yield ledger


def mounted(ledger, **options):
    return serving(Starlette(routes=[Mount("/ops", dashboard(ledger, **options))]))


def says(page, selector, text):
    page.locator(selector).filter(has_text=text).first.wait_for()


def is_sound(page):
    assert page.locator("script, img, #planted").count() == 0, page.url
    assert overflow(page) == 0, page.url
    assert SECRETS[1] not in page.content()


def shown_dates(page):
    labels = page.locator(".plot").first.locator(".bottom text:visible")
    assert all(label.bounding_box()["x"] >= 0 for label in labels.all())
    return [text for text in labels.all_text_contents() if re.search("[A-Z]", text)]


def test_an_engineer_on_a_phone_finds_what_is_wrong_and_acts_on_it(outage, page):
    page.set_viewport_size(PHONE)
    with mounted(outage, allow_actions=True, show_replies=True) as base:
        # Which host is failing, since when, and what does it say?
        page.goto(f"{base}/ops/")
        page.get_by_role("link", name="Hosts", exact=True).click()
        says(page, "#page", "api.example")
        assert "shop.example" not in page.inner_text("main")
        page.get_by_role("link", name="api.example").click()
        says(page, "#standing", "Failing since 2030-01-01 01:00:00")
        says(page, "#standing", "The last success was at 2030-01-01 00:00:00")
        says(page, "#failures", "503 Service Unavailable")
        says(page, "#failures .reply", "Overloaded <script>")
        assert shown_dates(page) == ["1 Jan"]
        is_sound(page)
        page.get_by_role("link", name="1 job over budget").click()
        page.get_by_role("link", name=PAGE).click()
        says(page, "#budget b", "12 of 12")
        is_sound(page)

        # One job, then all that match.
        for action, state in (("Pause", "paused"), ("Resume", "resumed"), ("Cancel", "cancelled")):
            page.get_by_role("button", name=action).click()
            page.get_by_role("button", name=f"{action} 1 job").click()
            says(page, "#done", f"1 job {state}.")
            says(page, "#events + .card tr", "by the dashboard from 127.0.0.1")
        assert outage.job(PAGE).cancelled
        page.goto(f"{base}/ops/jobs")
        page.get_by_label("Tag").fill(MARKUP)
        page.keyboard.press("Enter")
        says(page, "#actions", "3 matching jobs")
        says(page, "#jobs tr", "404 Not Found")
        assert len(set(page.locator("#jobs .identity").all_inner_texts())) == 3
        is_sound(page)
        page.get_by_role("button", name="Retry").click()
        says(page, "h1", "Retry 3 jobs?")
        is_sound(page)
        assert outage.counts(Select(url=HOOK))["queued"] == 0
        page.get_by_role("button", name="Retry 3 jobs").click()
        says(page, "#done", "3 jobs retried.")
        assert outage.counts(Select(url=HOOK))["queued"] == 3

        # An incident of years ago is still within reach.
        page.get_by_role("link", name="Overview").click()
        page.locator("#logs").get_by_role("link", name="incident.log").click()
        page.get_by_role("link", name="Loops", exact=True).click()
        says(page, "main", "7 loops in this period")
        page.locator(".loop h3 a").first.click()
        says(page, "#diagnosis", "No backoff")
        says(page, ".pager", "1 to 25 of 412")
        assert shown_dates(page) == ["4 Mar 03:00"]
        page.get_by_role("link", name="Hosts").click()
        page.get_by_label("From").fill("2025-03-04 12:00")
        page.get_by_label("To", exact=True).fill("2025-03-04")
        page.get_by_role("button", name="Show").click()
        says(page, "#page td.n", "731")

        # The exact match comes first, though another job is more recent.
        outage.enqueue(f"{PAGE}/2")
        page.get_by_role("searchbox").fill(PAGE)
        page.keyboard.press("Enter")
        says(page, "#actions", "2 matching jobs")
        assert page.locator("#jobs a.url").all_inner_texts() == [PAGE, f"{PAGE}/2"]
        assert all(url.startswith(f"{base}/ops/") for url in page.fetched)


def test_the_buttons_do_what_they_say_while_a_real_worker_retries(any_cli, server, page):
    server.routes["down"] = 503
    (any_cli.folder / "retryledger.toml").write_text(
        "[policy]\nbase_delay = 0.3\nmultiplier = 1\nmax_attempts = 9999\nbudget = false\n"
    )

    def press(action, jobs):
        page.get_by_role("button", name=action, exact=True).click()
        says(page, "h1", f"{action} {jobs} jobs?")
        sent = len(server.seen)
        if action != "Resume":  # every job moves on while the confirmation is open
            until(lambda: len(server.seen) > sent + 60)
        page.get_by_role("button", name=f"{action} {jobs} jobs").click()

    def nothing_more_is_sent():
        until(lambda: not ledger.counts()["submitting"])
        sent, probe = (
            len(server.seen),
            ledger.enqueue(server.url(f"/{len(server.seen)}", "localhost")),
        )
        until(lambda: ledger.job(probe.job.id).state == "succeeded")
        return len(server.seen) == sent + 1 and not ledger.counts()["queued"]

    with Ledger(any_cli.db, config=any_cli.folder / "retryledger.toml") as ledger:
        ledger.enqueue_many(server.url(f"/down/{number}") for number in range(30))
        worker = any_cli.start("work")
        until(lambda: len(server.seen) > 30)
        with mounted(ledger, allow_actions=True) as base:
            page.goto(f"{base}/ops/hosts")
            page.get_by_role("link", name=f"127.0.0.1:{server.port}").click()
            says(page, "#standing", "Failing since")
            press("Pause", 30)
            says(page, "#done", "30 jobs paused.")
            assert ledger.enqueue(server.url("/down/later")).job.paused
            assert nothing_more_is_sent()

            press("Resume", 31)
            says(page, "#done", "31 jobs resumed.")
            press("Cancel", 31)
            says(page, "#done", "31 jobs cancelled.")
            assert nothing_more_is_sent()

            server.routes["gone"] = 404
            ledger.enqueue_many(server.url(f"/gone/{number}") for number in range(40))
            until(lambda: ledger.counts()["failed"] == 71)
            page.goto(f"{base}/ops/actions/retry?state=failed")
            button = page.get_by_role("button", name="Retry 40 jobs")
            button.evaluate("it => { it.click(); setTimeout(() => it.click(), 15) }")
            says(page, "#done", "40 jobs retried.")
            page.get_by_role("link", name="Show them").click()
            says(page, "#actions", "40 matching jobs")
            until(lambda: ledger.counts()["failed"] == 71)
            assert {n for path, n in server.counts().items() if "gone" in path} == {2}
        worker.terminate()
        finish(worker)
        assert ledger.audit().requests == len(server.seen)


@pytest.mark.parametrize("shared_db", ["sqlite"], indirect=True)
def test_a_plain_dashboard_shows_commands_and_another_site_cannot_act(outage, browser):
    page, job = browser.new_page(), outage.job(PAGE)
    with mounted(outage) as base:
        page.goto(f"{base}/ops/jobs/{job.id}")
        assert f"retryledger cancel {job.id}" in page.inner_text("#commands")
        assert page.locator("main button, .reply").count() == 0
        for missing in ("jobs/none", "no/such/page/here"):
            assert page.goto(f"{base}/ops/{missing}").status == 404
            page.get_by_role("link", name="Hosts").click()
            page.wait_for_url(f"{base}/ops/hosts")

    # A page on another port shares our cookies, so suppose that it knows the whole form.
    with mounted(outage, allow_actions=True) as base:
        page.goto(f"{base}/ops/actions/cancel?job={job.id}")
        fields = page.inner_html("form[method=post]")
        form = f'<form method="post" action="{base}/ops/actions/cancel">{fields}</form>'
        with serving(Starlette(routes=[Mount("/", HTMLResponse(form))])) as other:
            page.goto(other)
            page.get_by_role("button").click()
            says(page, "main", "came from another site")
    assert outage.job(PAGE) == job


def test_an_operator_goes_from_a_loop_to_its_job_and_searches(busy, page):
    with serving(Starlette(routes=[Mount("/ops", dashboard(busy.ledger))])) as base:
        page.goto(f"{base}/ops")
        page.locator("#loops").get_by_role("link", name=LOOPING).click()
        page.wait_for_url(f"{base}/ops/jobs/*")
        assert "budget" in page.inner_text("#why")
        assert page.inner_text("#budget b") == "24 of 24"
        assert page.locator("#attempts + .card tbody tr").count() == 24
        page.get_by_role("link", name="Next").click()
        page.get_by_role("cell", name="created").wait_for()
        page.get_by_role("searchbox").fill("shop.example")
        page.keyboard.press("Enter")
        page.wait_for_url(f"{base}/ops/jobs?q=*")
        assert page.locator("#jobs tbody tr").count() == 3
        assert all(url.startswith(f"{base}/ops") for url in page.fetched)


def test_an_empty_store_says_what_to_do_next(page):
    with Ledger(":memory:") as ledger, serving(dashboard(ledger)) as base:
        for section, text in zip(
            SECTIONS,
            (
                "This ledger is empty",
                "Nothing was sent",
                "Nothing was sent",
                "no jobs yet",
                "No loops",
                "Nothing has been",
                "No job's",
            ),
            strict=True,
        ):
            assert page.goto(f"{base}/{section}").ok
            page.get_by_text(text).wait_for()


def test_hostile_text_stays_text_and_fits_a_phone(hostile, page):
    page.set_viewport_size(PHONE)
    jobs = [f"jobs/{job.id}" for job in hostile.ledger.jobs()]
    with serving(dashboard(hostile.ledger)) as base:
        seen = ""
        for path in (*SECTIONS, "hosts?host=api.example", *jobs):
            page.goto(f"{base}/{path}")
            assert page.locator("script, img, #planted").count() == 0
            assert overflow(page) == 0, path
            seen += page.inner_text("main")
        assert MARKUP in seen
        page.get_by_role("searchbox").fill(MARKUP)
        page.keyboard.press("Enter")
        page.wait_for_url(f"{base}/jobs?q=*")
        assert page.get_by_role("searchbox").input_value() == MARKUP
        assert page.locator("script, img, #planted").count() == 0
    assert HOSTILE not in seen


def test_the_policy_lets_our_style_in_and_would_keep_a_script_out(busy, browser):
    page = browser.new_page()
    with serving(dashboard(busy.ledger)) as base:
        page.goto(base)
        assert page.evaluate("getComputedStyle(document.querySelector('.tiles')).display") == "flex"
        with pytest.raises(Exception, match="Content Security Policy"):
            page.add_script_tag(content="window.ran = true")


def test_a_browser_signs_in_with_the_token_as_its_password(busy, browser):
    credentials = {"username": "anyone", "password": "pässword:with-a-colon"}
    app = dashboard(busy.ledger, token=credentials["password"])
    with serving(app) as base, watched(browser, http_credentials=credentials) as page:
        page.goto(f"{base}/jobs")
        assert page.inner_text("h1") == "Jobs"
