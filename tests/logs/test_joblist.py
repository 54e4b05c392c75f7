import io
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retryledger.adapters.files.job_list import read_jobs
from retryledger.domain.errors import InvalidInput

A, B = "https://a.example/é?x=1,2", "https://b.example/?a=1&b=2"
LISTS = {
    "list": f"# feeds\n{A}\n\n  {B}  \n",
    "quoted list": f'"{A}"\n{B}',
    "one column": f"URL\n{A}\n{B}\n",
    "csv": f'name,url\nx,"{A}"\n,\ny,{B}\n',
    "titled csv": f"My feeds;;\n\nName;Feed URL;\nx;{A};\ny;{B};\n",
    "json lines": f'{{"url": "{A}"}}\n\n{{"URL": "{B}"}}\n',
    "json array": f'["{A}", {{"url": "{B}"}}]',
    "opml": '<?xml version="1.0" encoding="ISO-8859-1"?>\n<opml><body><outline text="folder">'
    f'<outline xmlUrl="{A}"/></outline><outline XMLURL="{B}"/></body></opml>',
}


def jobs(tmp_path, content):
    path = tmp_path / "jobs"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_jobs(path))


def row_of(line, url):
    return line, {"url": url}


@pytest.mark.parametrize("text", LISTS.values(), ids=LISTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_every_kind_of_list_gives_the_same_jobs(tmp_path, text, encoding):
    found = jobs(tmp_path, text.replace("\n", "\r\n").encode(encoding))
    assert [fields["url"] for _, fields in found] == [A, B]


@pytest.mark.parametrize(
    "text",
    [
        f'url,kind,key,body\n{B},hook,NA,"{{""a"":1}}"\n',
        f'\n{{"url": "{B}", "kind": "hook", "key": "NA", "body": {{"a": 1}}}}\n',
    ],
)
def test_a_row_may_have_a_kind_a_key_and_a_body(tmp_path, text):
    [(_, fields)] = jobs(tmp_path, text)
    assert fields == {"url": B, "kind": "hook", "key": "NA", "body": b'{"a":1}'}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"url,kind\n,feed\n{B},\n", "no URL"),
        (f'url,kind\n"{B}"x,feed\n{B},\n', "quote"),
        (f"url,priority\n{B},high\n{B},\n", "priority cannot be used: it must be a whole number"),
        (f"url,at\n{B},1/2/2030\n{B},\n", "is not a time"),
        (f"url,json\n{B},{{a}}\n{B},\n", "not valid JSON"),
        (f"url,if new\n{B},perhaps\n{B},\n", "true or false"),
        (f"url,HTTP Method\n{B},PUT\n{B},\n", "'HTTP Method' cannot be used"),
        (f'\n{{"url": "{B}", "params": {{"id": 7}}}}\n{{"url": "{B}"}}\n', "no such field"),
        (f"url,send_at\n{B},2099-01-01\n{B},\n", "no such field"),
        (f"url,methd\n{B},PUT\n{B},\n", "its method cannot be used: it is spelt 'methd'"),
        (f'\n{{"url": "{B}", "Tags": ["a"]}}\n{{"url": "{B}"}}\n', "it is spelt 'Tags'"),
        (f"url,kind\n{B},a,b\n{B},\n", "3 cells"),
        (f'\n{{"url": \n{{"url": "{B}"}}\n', "not valid JSON"),
        (f'\n[1]\n{{"url": "{B}"}}\n', "not a JSON object"),
        (f'\n{{"url": ["x"]}}\n{{"url": "{B}"}}\n', "must be text"),
        *((f"\n{B} {more}\n{B}\n", "several cells") for more in ("tag=x", B, "[1]")),
        (f"\nName,https://c.example/\n{B}\n", "no header"),
        (f'<opml>\n<outline type="rss"/>\n<outline xmlUrl="{B}"/></opml>', "no xmlUrl"),
        (f'\n{{"url": "{B}", "body": {{"a": NaN}}}}\n{{"url": "{B}"}}\n', "not valid JSON"),
        (f'\n{{"url": "{B}"}} and more\n{{"url": "{B}"}}\n', "not valid JSON"),
        (f'\n{{"url": "x", "body": {{"url": "{B}"}}\n{{"url": "{B}"}}\n', "not valid JSON"),
        (
            f'<opml>\n<outline text="a xmlUrl="{A}"/>\n<outline xmlUrl="{B}"/></opml>',
            "no xmlUrl that can be read",
        ),
    ],
)
def test_a_bad_row_is_rejected_with_its_line_and_stops_nothing(tmp_path, text, reason):
    (line, why), good = jobs(tmp_path, text)
    assert (line, good) == (2, row_of(3, B))
    assert reason in why


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "empty"),
        ("<rss></rss>", "not OPML"),
        ('<!DOCTYPE o [<!ENTITY a "aaaa">]><opml>&a;</opml>', "entities"),
    ],
)
def test_a_file_that_is_no_list_is_refused(tmp_path, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        jobs(tmp_path, text)


def test_an_untidy_opml_export_gives_its_feeds_and_nothing_else(tmp_path):
    found = jobs(
        tmp_path,
        """<opml><head><title>Mine & yours</title></head><body>
        <outline text="The "best" blog" xmlUrl="https://a.example/1?x=1&region=eu&copy=2"/>
        <outline text="5" floppies&nbsp;" xmlUrl='feed://a.example/2'>
        </outline><outline type="rss" url="feed:https://a.example/3"/>
        <outline type="link" url="https://page.example/"/>
        <outline type="include" url="https://list.example/more.opml"/>
        <!-- <outline xmlUrl="https://old.example/"/> -->
        <outline isComment="true" text="off"><outline xmlUrl="https://off.example/"/></outline>
        <outline xmlUrl="https://a.example/4"/>
        </body></opml>""",
    )
    assert found == [
        row_of(2, "https://a.example/1?x=1&region=eu&copy=2"),
        row_of(3, "http://a.example/2"),
        row_of(4, "https://a.example/3"),
        row_of(9, "https://a.example/4"),
    ]


@pytest.mark.parametrize(
    ("entry", "first"),
    [
        ('<outline text="<a href="/x">y</a> <script>" xmlUrl="https://a.example/"/>', [False]),
        ('<outline xmlUrl="https://a.example//>', [True]),
        ('<outline isComment="true" text="a "b" > c"/>', []),
        ("<![odd[ x", []),
    ],
)
def test_a_broken_opml_entry_costs_at_most_itself(tmp_path, entry, first):
    *before, last = jobs(tmp_path, f'<opml><body>{entry}\n<outline xmlUrl="{B}"/></body></opml>')
    assert ([isinstance(why, str) for _, why in before], last) == (first, row_of(2, B))


def test_an_opml_file_that_is_cut_short_says_so(tmp_path):
    good, *_, (_, why) = jobs(
        tmp_path, f'<opml><outline xmlUrl="{B}"/>\n<outline xmlUrl="https://c'
    )
    assert good == row_of(1, B)
    assert "cut short" in why


def test_columns_that_are_not_meant_as_fields_are_only_noted(tmp_path):
    path, notes = tmp_path / "jobs.csv", []
    path.write_text(f"name,url,url2,date,lat,source,stage,tag,tags\na,{B},b,c,d,e,f,ann,g\n")
    assert list(read_jobs(path, note=notes.append)) == [(2, {"url": B, "tag": "ann"})]
    assert "ignored 'name', 'url2', 'date', 'lat', 'source', 'stage', 'tags'" in notes[0]


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(B.encode())))
    assert list(read_jobs("-")) == [row_of(1, B)]


def test_an_encoding_can_be_given(tmp_path):
    path, url = tmp_path / "jobs.txt", "https://a.example/\u043d\u043e\u0432\u043e\u0435"
    path.write_bytes(url.encode("cp1251"))
    assert list(read_jobs(path, "cp1251")) == [row_of(1, url)]


def test_an_open_quote_says_which_lines_it_cost(tmp_path):
    (bad,) = jobs(tmp_path, f'url,kind\n"{B},feed\n{B},\n{B},\n')
    assert bad == (2, "a quote is out of place or never closed, so nothing was read up to line 4")


@pytest.mark.parametrize(
    "text",
    [
        f'{{"data": {{"items": [{{"url": "{A}"}}, {{"url": "{B}"}}]}}}}',
        f'{{\n  "feeds": [\n    {{"url": "{A}"}},\n    {{"url": "{B}"}}\n  ]\n}}\n',
        f'{{\n  "url": "{A}"\n}}\n{{\n  "url": "{B}"\n}}\n',
    ],
)
def test_json_as_exports_and_jq_write_it(tmp_path, text):
    assert [fields["url"] for _, fields in jobs(tmp_path, text)] == [A, B]


@settings(max_examples=150)
@given(
    st.sampled_from(sorted(LISTS)), st.integers(0, 200), st.binary(max_size=4), st.integers(0, 5)
)
def test_a_damaged_list_gives_rows_in_order_or_a_refusal_that_names_it(
    tmp_path_factory, name, at, noise, lost
):
    folder, data = tmp_path_factory.getbasetemp(), LISTS[name].encode()
    try:
        lines, refusal = (
            [line for line, _ in jobs(folder, data[:at] + noise + data[at + lost :])],
            "",
        )
    except InvalidInput as error:
        lines, refusal = [], str(error)
    assert lines == sorted(lines)
    assert not refusal or str(folder / "jobs") in refusal
