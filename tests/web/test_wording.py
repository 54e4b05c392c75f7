import pytest

from retryledger.adapters.html.wording import cause, readable
from retryledger.domain import Outcome
from retryledger.domain.urls import normalise


@pytest.mark.parametrize(
    "url",
    ["https://a.example/новости?q=день", "https://a.example/日本語、記事", "/مقالات/😀", "/café"],
)
def test_a_url_is_shown_in_its_own_letters(url):
    assert readable(normalise(url)) == url


@pytest.mark.parametrize(
    "url",
    [
        "/a%2Fb%20c%3Cb%3E",
        "/%E2%80%AEfdp.exe",  # reverses what follows
        "/a%E2%80%8Bb%C2%A0%E3%85%A4",  # invisible
        "/a%EF%BC%8Fb",  # a wide slash
        "/%E9%FF",  # not UTF-8
        "https://xn--pple-43d.example/",  # one Cyrillic letter among Latin ones
        "https://xn--.example/xn--e1afmkfd",
    ],
)
def test_what_could_disguise_a_url_stays_encoded(url):
    assert readable(url) == url


def test_a_host_in_one_script_is_decoded():
    assert readable("https://xn--e1afmkfd.example/") == "https://пример.example/"


def test_every_outcome_has_words_and_any_status_is_named():
    assert [outcome for outcome in Outcome if cause(outcome, None) == outcome] == []
    assert cause("http_5xx", 503) == "503 Service Unavailable"
    assert cause("http_5xx", 529) == "529: server error"
    assert cause("parsing", 200) == "200 OK: the reply could not be parsed"
