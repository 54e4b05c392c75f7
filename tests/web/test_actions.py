"""Retry, cancel, pause and resume. The browser's part is in test_dashboard_in_browser.py."""

import html
import re
import shlex

import pytest
from web_client import fetch, read, words

from retryledger import Select
from retryledger.testing import Harness
from retryledger.web import actions, dashboard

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


def test_pausing_a_whole_tag_holds_its_later_jobs(ledger):
    for action, paused in (("pause", True), ("resume", False)):
        asked = Confirmation(ledger, f"/actions/{action}?tag=customer-7")
        assert "whole tag" in asked.text
        asked.post()
        assert ledger.enqueue(f"{GOOD}/{action}", tag="customer-7").job.paused is paused


def test_more_matches_than_one_command_takes_are_admitted(ledger, monkeypatch):
    monkeypatch.setattr(actions, "MOST_JOBS", 2)
    monkeypatch.setattr(actions, "_AT_A_TIME", 1)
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
