"""URLs, durations, Retry-After and policies."""

import subprocess
import sys
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retryledger import InvalidInput, Policy
from retryledger.domain import Reply, parse_retry_after
from retryledger.domain.time import seconds
from retryledger.domain.urls import host_matches, normalise, route

NOW = datetime(1994, 11, 6, 8, 0, 0, tzinfo=UTC)


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        ("HTTP://API.Example:80", "http://api.example/"),
        ("https://api.example:443/a#top", "https://api.example/a"),
        ("https://api.example:80/A/", "https://api.example:80/A/"),
        ("https://api.example/%7euser/%2f?q=%c3%a9", "https://api.example/~user/%2F?q=%C3%A9"),
        ("https://api.example/é x", "https://api.example/%C3%A9%20x"),
        ("https://api.example/?b=1&a=2", "https://api.example/?b=1&a=2"),
        ("http://[::1]:80/", "http://[::1]/"),
    ],
)
def test_normalising_changes_spelling_and_not_meaning(given, normal):
    assert normalise(given) == normal


def test_options_drop_the_query_or_parameters_or_the_final_slash():
    url = "https://api.example/a/?utm=1&id=2"
    assert normalise(url, drop_query=True) == "https://api.example/a/"
    assert normalise(url, drop_params=["utm"], fold_slash=True) == "https://api.example/a?id=2"


@pytest.mark.parametrize(
    ("url", "folded"),
    [
        (
            "https://ann:pw@10.0.0.1:81/v2/orders/42/7?a=1",
            "https://10.0.0.1:81/v2/orders/{id}/{id}",
        ),
        ("/users/0b7c1b1e-1111-4222-8333-444455556666/", "/users/{id}/"),
        ("/v1beta1/customers/cus_9s6XKzkNRiz8i3/user-7.json", "/v1beta1/customers/{id}/{id}"),
        ("/oauth2/s3/v1.0/ann%40mail.example", "/oauth2/s3/v1.0/{id}"),
        ("shop.tasks.pay", "shop.tasks.pay"),
        (normalise("/v2/цены/42"), normalise("/v2/цены") + "/{id}"),
        (normalise("/商品一覧/заказ-7"), normalise("/商品一覧") + "/{id}"),
        (normalise("/" + "каталог" * 6), normalise("/" + "каталог" * 6)),
        ("/files/a%2Fb%2F2024.txt/%FF%A1%00", "/files/{id}/{id}"),
    ],
)
def test_a_route_folds_ids_and_keeps_words(url, folded):
    assert route(url) == folded == route(folded)


@given(st.text(st.characters(), max_size=50))
def test_any_text_can_be_stored_as_a_detail(text):
    detail = Reply(outcome="unexpected", detail="\x1b[2J\0\ud800" + text).detail
    assert detail.startswith(r"\x1b[2J\x00\ud800")
    assert detail.encode().decode() == detail


def test_a_host_named_without_a_port_matches_every_port():
    assert host_matches("API.example", "api.example:8443")
    assert host_matches("api.example:443", "api.example:443")
    assert not host_matches("api.example:443", "api.example:8443")
    assert not host_matches("example", "api.example:443")


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata", "America/Los_Angeles"])
@pytest.mark.parametrize(
    ("header", "wait"),
    [
        ("0", 0),
        (" 120 ", 120),
        ("292.05", 293),
        ("9" * 5000, 1e12),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 2977),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 2977),
        ("Sun Nov  6 08:49:37 1994", 2977),
        ("Sat, 05 Nov 1994 08:49:37 GMT", 0),
        *((bad, None) for bad in ("", "-5", "+5", "1e3", "nan", "inf", "soon", "٣", "1, 2")),
        ("Wed, 31 Nov 1994 08:49:37 GMT", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_retry_after_in_every_form_and_zone(header, wait, zone):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        found = parse_retry_after(header, NOW)
    time.tzset()
    assert found == wait


@pytest.mark.parametrize(
    ("text", "value"), [("2m", 120), ("1h 30min", 5400), ("1.5", 1.5), ("3 Days", 259_200)]
)
def test_durations(text, value):
    assert seconds(text) == value


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_atempts": 3}, "max_atempts: unknown setting"),
        ({"max_attempts": 0}, "max_attempts"),
        ({"budget": True}, "give a number"),
        ({"base_delay": "soon"}, "base_delay: 'soon' is not a duration"),
        ({"base_delay": -1}, "not a duration"),
        ({"base_delay": float("nan")}, "not a duration"),
        (
            {"claim_timeout": 10},
            r"claim_timeout \(10 s\) is shorter than request_timeout \(6 min\)",
        ),
        ({"classes": {"ok": {}}}, "ok is not a failure class"),
    ],
)
def test_a_bad_policy_is_refused_with_its_cause(settings, cause):
    with pytest.raises(InvalidInput, match=cause):
        Policy.of(**settings)


def test_a_long_first_wait_lifts_the_inherited_ceiling():
    assert Policy.of(base_delay="2h").backoff(1) == 7200


def test_importing_the_domain_loads_no_io_library():
    heavy = {"httpx", "aiohttp", "polars", "typer", "sqlite3", "psycopg", "eventsourcing"}
    code = "import sys; from retryledger.domain import *; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "transitions" in loaded.stdout.split()
    assert heavy.isdisjoint(loaded.stdout.split())
