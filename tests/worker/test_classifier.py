import httpx
import pytest

from retryledger import Config, Kind, Verdict
from retryledger.testing import Harness

A = "https://api.example/a"
ARTICLE = "<p>Captchas and login forms, explained at length.</p>" * 60


def page(title, body=""):
    return httpx.Response(200, html=f"<!DOCTYPE html><title>{title}</title><body>{body}</body>")


def submit(reply, **kind):
    with Harness([reply], config=Config(kinds={"default": Kind(**kind)})) as h:
        return h.ledger.submit(A)


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        *((204, "ok"), (304, "ok"), (202, "ok"), (401, "authentication"), (403, "authentication")),
        *((404, "http_4xx"), (429, "http_429"), (502, "http_5xx"), (301, "unexpected")),
        (httpx.ReadTimeout("slow"), "timeout"),
        (httpx.ConnectError("refused"), "connection"),
        (RuntimeError("a bug in an auth flow"), "unexpected"),
    ],
)
def test_the_default_classes(reply, outcome):
    assert submit(reply).reply.outcome == outcome


@pytest.mark.parametrize(
    ("reply", "wall"),
    [
        (page("Just a moment..."), "a challenge page"),
        (httpx.Response(200, headers={"cf-mitigated": "challenge"}), "a challenge page"),
        (page("Verify", '<div class="g-recaptcha"></div>'), "a captcha"),
        (page("Sign in", "<form><INPUT name=p TYPE='password'></form>"), "a login wall"),
    ],
)
def test_a_block_page_served_with_a_200_is_blocked_only_if_the_kind_asks(reply, wall):
    found = submit(reply, check_blocked=True, parse="xml").reply
    assert (found.outcome, found.detail) == ("blocked", wall)
    assert submit(reply).reply.outcome == "ok"


@pytest.mark.parametrize(
    "reply",
    [
        page("A post", f'{ARTICLE}<div class="g-recaptcha"></div><input type="password">'),
        httpx.Response(
            200, text="<rss><title>Just a moment</title><![CDATA[<html> g-recaptcha]]></rss>"
        ),
        httpx.Response(200, json={"html": "<html><title>Access denied</title>"}),
    ],
)
def test_content_that_only_mentions_a_wall_is_not_blocked(reply):
    assert submit(reply, check_blocked=True).reply.outcome == "ok"


@pytest.mark.parametrize(("parse", "good"), [("json", "{}"), ("xml", "<a/>"), (int, "7")])
def test_a_body_that_does_not_parse_is_a_parsing_failure(parse, good):
    assert submit(httpx.Response(200, text=good), parse=parse).reply.outcome == "ok"
    assert submit(httpx.Response(200, text="<{"), parse=parse).reply.outcome == "parsing"
    assert submit(304, parse=parse).reply.outcome == "ok"


async def rate_limited(response):
    return Verdict("http_429", retry_after=90)


@pytest.mark.parametrize(
    ("classify", "status", "outcome"),
    [
        (lambda response: "degraded", "succeeded", "degraded"),
        (lambda response: None, "succeeded", "ok"),
        (rate_limited, "deferred", "http_429"),
        (lambda response: response.json(), "retry_scheduled", "unexpected"),
        (lambda response: "fine", "retry_scheduled", "unexpected"),
        (lambda response: "pending", "retry_scheduled", "unexpected"),
        (lambda response: Verdict("http_429", retry_after=-1), "retry_scheduled", "unexpected"),
    ],
)
def test_a_classifier_decides_and_its_mistakes_are_counted_failures(classify, status, outcome):
    done = submit(200, classify=classify)
    assert (done.status, done.reply.outcome) == (status, outcome)


def test_a_classifier_that_breaks_on_an_error_page_leaves_it_to_the_status():
    assert submit(502, classify=lambda response: response.json()).reply.outcome == "http_5xx"
