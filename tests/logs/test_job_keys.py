import re

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs_samples import URL, access_line, json_lines, read, rows

from retryledger.adapters.logs.joining.identity import plain_urls
from retryledger.adapters.logs.options import ReadOptions
from retryledger.domain.errors import InvalidInput
from retryledger.domain.masking import mask
from retryledger.domain.urls import normalise

URL_LIKE = re.compile(
    r"(/(hooks|services|catch|reset|token|T01|[A-Za-z0-9._~-]{1,24})){1,3}"
    r"([?&](q|page|code|key|token|otp|api_key|state|sig)=([0-9]{1,8}|[A-Za-z0-9._~-]{1,24})){0,2}"
)
CALL = {"time": "2025-03-14T13:00:07Z", "url": URL, "status": 500}


def urls(tmp_path, *paths, **options):
    text = "\n".join(access_line(path=path) for path in paths)
    return [row.url for row in rows(tmp_path, text, **options)]


def test_spellings_of_one_url_are_one_job(tmp_path):
    assert urls(tmp_path, "HTTPS://API.example:443/%6Aobs#top", URL) == [URL, URL]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "/a/?id=1&_=99"),
        ({"ignore_params": ["_"]}, "/a/?id=1"),
        ({"ignore_query": True, "fold_slash": True}, "/a"),
    ],
)
def test_parts_of_a_url_are_ignored_only_on_request(tmp_path, options, expected):
    assert urls(tmp_path, "/a/?id=1&_=99", **options) == [expected]


def test_secrets_are_masked_without_merging_jobs(tmp_path):
    first, second = urls(tmp_path, "/a?token=hunter2", "/a?token=hunter3")
    assert first != second
    assert "hunter" not in first + second


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.from_regex(URL_LIKE, fullmatch=True), min_size=20, max_size=20))
def test_the_urls_that_skip_tidying_never_needed_it(some):
    some = pl.Series([*some, "/a?page=2"])
    plain = some.filter(plain_urls(some, ReadOptions())).to_list()
    assert "/a?page=2" in plain
    assert [mask(normalise(url, fold_slash=True)) for url in plain] == plain


@pytest.mark.parametrize(
    "call",
    [
        {"payload": {"page": "https://shop.example/"}},
        {"body": '{"page": "https://shop.example/"}'},
        {"request_body": "a=1&page=https%3A%2F%2Fshop.example%2F"},
        {"url": f"{URL}?page=https%3A%2F%2Fshop.example%2F"},
    ],
)
def test_the_jobs_url_can_be_inside_the_request(tmp_path, call):
    (row,) = rows(tmp_path, json_lines(CALL | call), url_in="page")
    assert row.url == row.job == "https://shop.example/"


def test_the_key_can_be_any_fields_and_hides_secret_ones(tmp_path):
    calls = [CALL | {"tenant": {"name": "a"}, "api_key": f"Bearer hunter{n % 2}"} for n in range(4)]
    found = rows(tmp_path, json_lines(*calls), key=["url", "tenant.name", "api_key"])
    assert {row.url for row in found} == {URL}
    assert len({row.job for row in found}) == 2
    assert found[0].job.startswith(f"{URL} tenant.name=a api_key=***")
    assert "hunter" not in str(found)


def test_a_key_that_no_line_has_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="--key tenant"):
        read(tmp_path, access_line(), key=["url", "tenant"])


def test_a_clients_port_is_not_part_of_its_name(tmp_path):
    calls = [CALL | {"client": name} for name in ("10.0.0.1:4711", "[::1]:4712", "::1", "a\x07")]
    found = rows(tmp_path, json_lines(*calls))
    assert [row.client for row in found] == ["10.0.0.1", "::1", "::1", r"a\x07"]


def test_a_payload_is_kept_only_as_a_digest(tmp_path):
    found = rows(tmp_path, json_lines(*(CALL | {"body": f"hunter{n % 2}"} for n in range(3))))
    assert found[0].payload == found[2].payload != found[1].payload
    assert "hunter" not in str(found)
