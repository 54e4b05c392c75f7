"""Format files as users write them, and the documentation that is made from ours."""

import re
from datetime import datetime

import pytest
from logs_samples import ROOT, read, rows, write

from retryledger.adapters.logs.fields import FIELDS
from retryledger.adapters.logs.formats.catalogue import built_in
from retryledger.domain.errors import InvalidInput

HOW_TO = (ROOT / "docs" / "how-to" / "log-formats.md").read_text()
LOG = "2025-03-14 13:00:07 sending order 17 to https://a.example/?token=hunter2\n"


def test_the_reference_names_every_format():
    page = (ROOT / "docs" / "reference" / "logs.md").read_text()
    assert [each.name for each in built_in() if f"`{each.name}`" not in page] == []


def test_every_format_has_a_description_and_a_sample():
    assert [each.name for each in built_in() if not (each.description and each.sample)] == []


def test_the_how_to_names_every_field_that_a_column_can_hold():
    assert [name for name in FIELDS if f"`{name}`" not in HOW_TO] == []


def test_the_how_tos_format_reads_the_how_tos_log(tmp_path):
    log, format = (
        re.search(rf"[`~]{{3}}{kind}\n(.*?)[`~]{{3}}", HOW_TO, re.S)[1] for kind in ("text", "toml")
    )
    found = rows(tmp_path, log, format=str(write(tmp_path, format, "Courier.toml")))
    assert [(row.kind, row.url, row.work, row.outcome, row.wait) for row in found] == [
        ("Courier", "SendInvoice", "17", "timeout", 30),
        ("Courier", "SendInvoice", "18", "ok", None),
    ]
    assert found[0].at == datetime.fromisoformat("2025-03-01T10:00:00Z").timestamp() * 10**6


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[rule]", "not valid TOML.*line 1"),
        ("", r"no \[\[rule\]\]"),
        ("[[rule]]\npatern = 'x'", "rule 1 patern: no such key"),
        ("[[rule]]\npattern = 'x'\nrole = 'begin'", "rule 1 role: .*'start'"),
        ("[[rule]]\nrole = 'end'", "needs a pattern or a where"),
        ("[[rule]]\npattern = '(?P<url>'", "rule 1 is not a regular expression"),
        ("[[rule]]\npattern = '%{path}'", r"\[parts\] has no 'path'"),
        ("[[rule]]\npattern = '(?P<uri>.*)'", "no rule gives a url"),
        ("[[rule]]\npattern = '(?P<a>.*)'\nfields = {url = '{b}'}", "no group named b"),
        ("[[rule]]\npattern = '(?P<a>.*)'\nfields = {uri = '{a}'}", "'uri' is not a field"),
        ("carry = ['x']\n[[rule]]\npattern = '(?P<url>.*)'", "'x' is not a field"),
        ("[[rule]]\npattern = 'GET (?P<url>.*)'", "no line fits --format"),
        (
            "[[rule]]\npattern = 'to (?P<url>.*)'\n"
            "[[sample]]\ntext = 'to /a'\nexpect = [{url = '/b'}]",
            "sample 1: submission 1 has url '/a', not '/b'",
        ),
    ],
)
def test_a_format_file_that_cannot_work_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(tmp_path, LOG, format=str(write(tmp_path, text, "mine.toml")))


@pytest.mark.parametrize(("name", "cause"), [("celary", "celery"), ("gone.toml", "No such file")])
def test_an_unknown_format_is_refused(tmp_path, name, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(tmp_path, LOG, format=name)


def test_a_refusal_shows_a_line_without_its_secret_and_how_to_describe_it(tmp_path):
    with pytest.raises(
        InvalidInput, match=r"Line 2 is: `2025.*order 17.*--pattern.*--format"
    ) as it:
        read(tmp_path, f"starting\n{LOG}", format="celery")
    assert "hunter2" not in str(it.value)
