import pytest

from retryledger import Result
from retryledger.web.reply_excerpts import excerpt


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ('{"code": "bad_key", "api_key": "hunter two"}', '{"code": "bad_key", "api_key": "***"}'),
        ('{"tokens": ["abc", "def"], "n": 2}', '{"tokens": [***], "n": 2}'),
        ("Authorization: Bearer abc\nis wrong", "Authorization: Bearer *** is wrong"),
        ("jo@shop.example paid with 4242 4242 4242 4242", "*** paid with ***"),
        ("key sk-live-abcdefgh or 0123456789abcdef0123456789", "key *** or ***"),
        ("<html><style>a{}</style><h1>Down</h1><p>Back&nbsp;soon</p><script>x", "Down Back soon"),
        ("x " * 145 + "0123456789abcdef0123456789", "x " * 145 + "***"),
        ("\0\1\2" * 10, "(30 bytes, not text)"),
    ],
)
def test_an_excerpt_keeps_the_message_and_masks_what_looks_private(body, shown):
    assert excerpt(Result(500, {}, body.encode())) == shown
