"""Retry, cancel, pause and resume. The browser's part is in test_dashboard_in_browser.py."""

import html
import re
import shlex

import httpx
import pytest
from web_client import fetch, links, read, words

from retryledger import Config, Policy, Request, Select
from retryledger.domain.commands.send import claim
from retryledger.testing import Harness
from retryledger.web import dashboard, plans

GOOD, BAD = "https://a.example/good", "https://a.example/bad"


@pytest.fixture
def ledger():
    with Harness({GOOD: [200], "*": [404]}) as harness:
        harness.ledger.enqueue(GOOD, tag="it's; $(x)")
        harness.ledger.enqueue_many([f"{BAD}/{number}" for number in range(3)])
        harness.run()
        yield harness.ledger


class Confirmation:
    def __init__(self, ledger, path, **options):
        self.app, self.path = dashboard(ledger, allow_actions=True, **options), path
        page = fetch(self.app, path, auth=("", options.get("token", "")))
        self.text, self.cookie = words(page.text), page.headers["set-cookie"].partition(";")[0]
        hidden = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text)
        self.form = {name: html.unescape(value) for name, value in hidden}

    def post(self, headers=None, form=None, **options):
        headers = {"cookie": self.cookie} | (headers or {})
        data = self.form | (form or {})
        return fetch(self.app, self.path, "POST", headers=headers, data=data, **options)

    def confirm(self):
        return self.post(follow_redirects=True)


def test_the_command_goes_to_the_jobs_that_were_counted_and_have_not_moved_on(ledger):
    asked = Confirmation(ledger, "/actions/pause?state=failed")
    assert "Pause 3 jobs?" in asked.text
    ledger.retry(f"{BAD}/0")
    ledger.cancel(ledger.enqueue(f"{BAD}/late").job)
    assert "2 jobs paused. Show them . 1 job had moved on" in words(asked.confirm().text)
    assert {job.url for job in ledger.jobs() if job.paused} == {f"{BAD}/1", f"{BAD}/2"}


def test_a_selection_leaves_finished_and_cancelled_work_alone(ledger):
    ledger.cancel(ledger.enqueue(f"{BAD}/cancelled").job)
    asked = Confirmation(ledger, "/actions/retry?q=a.example")
    assert "Retry 3 jobs?" in asked.text
    assert "1 matching job will be left alone: it has already succeeded" in asked.text
    asked.post()
    assert {job.url for job in ledger.jobs(Select(state="queued"))} == {
        f"{BAD}/{n}" for n in range(3)
    }
    assert "Retry 1 job?" in Confirmation(ledger, f"/actions/retry?job={ledger.job(GOOD).id}").text


def test_a_mistaken_cancel_can_be_undone(ledger):
    ledger.enqueue_many(Request(f"{GOOD}/{number}", tag="t") for number in range(2))
    Confirmation(ledger, "/actions/cancel?tag=t").post()
    app = dashboard(ledger, allow_actions=True)
    page = fetch(app, "/actions/retry?tag=t").text
    assert "each because it was cancelled. Include 2 cancelled jobs" in words(page)
    link = next(link for link in links(page) if "cancelled" in link)
    assert words(Confirmation(ledger, f"/actions/{link}").confirm().text).startswith(
        "2 jobs retried"
    )


def test_pausing_a_whole_tag_holds_its_later_jobs(ledger):
    for action, paused in (("pause", True), ("resume", False)):
        asked = Confirmation(ledger, f"/actions/{action}?tag=customer-7")
        assert "whole tag" in asked.text
        asked.post()
        assert ledger.enqueue(f"{GOOD}/{action}", tag="customer-7").job.paused is paused


@pytest.mark.parametrize("action", ["pause", "cancel"])
def test_live_jobs_count_as_one_state(ledger, action):
    def send(job):
        ledger._store.write(lambda t: t.append(claim(t.job(job.id), t.now, Policy())))

    early, late, _ = (ledger.enqueue(f"{GOOD}/{number}").job for number in range(3))
    send(early)
    asked = Confirmation(ledger, f"/actions/{action}?state=queued")
    assert "3 jobs? state queued or submitting" in asked.text
    send(late)
    assert re.search(r"^3 jobs \w+ed. Show them . Jobs", words(asked.confirm().text))


def test_a_hosts_page_pauses_it_with_its_later_jobs(ledger):
    app = dashboard(ledger, allow_actions=True)
    for action, paused in (("pause", True), ("resume", False)):
        assert f"This host: {action.title()}" in words(fetch(app, "/hosts?host=a.example").text)
        asked = Confirmation(ledger, f"/actions/{action}?host=a.example")
        assert "whole host" in asked.text
        asked.post()
        assert ledger.enqueue(f"{GOOD}/{action}").job.paused is paused
        assert ("paused as they arrive: a.example" in read(ledger, "/circuits")) is paused


def test_a_port_of_a_paused_host_offers_to_resume_that_host(ledger):
    ledger.pause(Select(host="a.example"))
    page = fetch(dashboard(ledger, allow_actions=True), "/hosts?host=a.example:8443").text
    assert re.search(r'(?s)name="host" value="a.example">.*>Resume<', page)


def test_an_operators_resends_raise_no_storm():
    with Harness([503, 503, 200], config=Config(policy={"max_attempts": 1})) as harness:
        harness.ledger.enqueue_many(f"{BAD}/{number}" for number in range(40))
        for _ in range(3):
            harness.run("20s")
            if harness.ledger.counts()["failed"]:
                Confirmation(harness.ledger, "/actions/retry?state=failed").post()
        assert harness.ledger.audit().submissions == 120
        assert "No loops in" in read(harness.ledger, "/loops")


def test_a_form_sent_twice_works_once_and_tells_what_was_done(shared_db):
    with Harness([404], db=shared_db) as harness:
        ledger = harness.ledger
        ledger.enqueue_many(f"{BAD}/{number}" for number in range(3))
        ledger.enqueue(GOOD, tag="other")
        harness.run()
        asked = Confirmation(ledger, "/actions/retry?q=bad")
        Confirmation(ledger, "/actions/retry?tag=other").post()
        for _ in range(2):  # on another server each time, and the jobs have failed again
            asked.app = dashboard(ledger, allow_actions=True)
            page = asked.confirm().text
            assert words(page).startswith("3 jobs retried. Show them . Jobs")
            harness.run()
        assert ledger.audit(prefix=BAD).submissions == 6
        those = fetch(asked.app, next(link for link in links(page) if "acted" in link)[1:])
        assert sorted(re.findall(r"https://\S+", words(those.text))) == [
            f"{BAD}/{n}" for n in range(3)
        ]


def test_a_retry_says_what_stays_held_and_offers_to_force_it():
    wait = httpx.Response(429, headers={"Retry-After": "7200"})
    with Harness({BAD: [wait], "*": [404]}) as harness:
        ledger = harness.ledger
        ledger.enqueue_many([GOOD, BAD])
        later = ledger.enqueue(f"{GOOD}/later", delay="5h").job
        harness.run()
        asked = Confirmation(ledger, "/actions/retry")
        assert "1 job will stay held by the server's Retry-After. Force" in asked.text
        assert "1 matching job will be left alone: it keeps its own time" in asked.text
        forced = Confirmation(ledger, "/actions/retry?force=1").text
        assert re.search(r"Force 2 jobs\? .* left alone: it keeps its own time", forced)
        page = asked.confirm().text
        assert re.match(r"1 job retried. .* 1 job stays held .* was not sent", words(page))
        harness.run()
        assert ledger.job(BAD).submissions == 1

        forced = Confirmation(ledger, next(link for link in links(page) if "force" in link)[1:])
        assert "Force 1 job?" in forced.text
        assert words(forced.confirm().text).startswith("1 job retried.")
        harness.run()
        assert (ledger.job(BAD).submissions, ledger.job(later.id)) == (2, later)


def test_a_retry_admits_that_the_hosts_circuit_is_open():
    config = Config(hosts={"a.example": {"circuit_failures": 1, "circuit_open": "12h"}})
    with Harness([503], config=config) as harness:
        id = harness.ledger.enqueue(BAD).job.id
        harness.run()
        asked = Confirmation(harness.ledger, f"/actions/retry?job={id}")
        assert "1 job will not go at once. The circuit of its host" in asked.text
        assert "1 job must first wait for a host's limit" in words(asked.confirm().text)


def test_a_damaged_form_or_link_changes_nothing(ledger):
    asked = Confirmation(ledger, "/actions/retry")
    for form in ({"position": "x"}, {"failed": "' OR 1=1"}):
        assert asked.post(form=form).status_code == 400
    assert fetch(asked.app, "/jobs?acted=retry-1").status_code == 400
    assert 'id="done"' not in fetch(asked.app, "/jobs?done=x.1.1.1.1").text
    assert ledger.counts()["queued"] == 0


def test_more_matches_than_one_command_takes_are_admitted(ledger, monkeypatch):
    monkeypatch.setattr(plans, "MOST_JOBS", 2)
    monkeypatch.setattr(plans, "_AT_A_TIME", 1)
    text = Confirmation(ledger, "/actions/retry?state=failed").text
    assert "Retry 2 jobs?" in text
    assert "1 more match than one command takes" in text


@pytest.mark.parametrize(
    ("headers", "form"),
    [
        ({"sec-fetch-site": "cross-site"}, {}),
        ({"sec-fetch-site": "same-site", "origin": "http://localhost:8000"}, {}),
        ({"origin": "http://other.example"}, {}),
        ({"origin": "null"}, {}),
        ({"origin": "http://["}, {}),
        ({"cookie": ""}, {}),
        ({"cookie": "retryledger_form="}, {"csrf": ""}),
        ({}, {"csrf": "é" * 43}),
    ],
)
def test_a_form_from_elsewhere_changes_nothing(ledger, headers, form):
    asked = Confirmation(ledger, "/actions/retry")
    assert asked.post(headers, form).status_code == 403
    assert ledger.counts()["queued"] == 0
    assert asked.post({"origin": "http://localhost"}).status_code == 303
    assert ledger.counts()["queued"] == 3


@pytest.mark.parametrize(
    ("user", "by"), [("ops", "ops on the dashboard"), ("s3cret", "the dashboard")]
)
def test_the_history_says_who_acted_and_never_holds_the_token(ledger, user, by):
    asked = Confirmation(ledger, "/actions/retry", token="s3cret")
    assert asked.post().status_code == 401
    asked.post(auth=(user, "s3cret"))
    assert ledger.history(f"{BAD}/0").events[-1].data["by"] == f"{by} from 127.0.0.1"


def test_without_the_option_there_are_only_commands_to_copy(ledger):
    asked = Confirmation(ledger, "/actions/retry")
    asked.app = dashboard(ledger)
    assert (asked.post().status_code, fetch(asked.app, asked.path).status_code) == (405, 404)

    def command(**query):
        text = read(ledger, "/jobs", **query)
        return shlex.split(re.search(r"retryledger retry (.*?) (retryledger|Add your)", text)[1])

    assert command(state="succeeded", tag="it's; $(x)") == ["--state=succeeded", "--tag=it's; $(x)"]
    # No flag searches, so the jobs are named, but not the one that a selection would spare.
    assert set(command(q="a.example")) == {job.id for job in ledger.jobs(Select(state="failed"))}
