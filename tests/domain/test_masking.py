import re

import pytest
from driving import START
from hypothesis import given
from hypothesis import strategies as st

from retryledger import InvalidInput, Ledger
from retryledger.domain import Reply, create, dump_event
from retryledger.domain.masking import (
    MAY_HOLD_SECRET,
    UNKEYED,
    mask,
    mask_private,
    mask_text,
    without_quotes,
)

TOKEN = "Zq7hunter2Xk41mPw9TbLc83Vd05RnYe"
UUID = "0b7c1b1e-1111-4222-8333-444455556666"


@pytest.mark.parametrize(
    "url",
    [
        "https://user:hunter2@api.example/",
        "https://user:x@hunter2@api.example/",
        "https://hunter2@api.example/",
        "https://api.example/?a=1&access_token=hunter2&b=2",
        "https://api.example/?apiKey=hunter2",
        "https://api.example/?wskey=hunter2",
        "https://api.example/?X-Amz-Signature=hunter2",
        "https://api.example/?user%5Bpassword%5D=hunter2",
        "https://api.example/?%74oken=hunter2",
        f"https://api.example/?k={TOKEN}",
        "https://hooks.example/services/T01/B02/hunter2aaaaaaaaaaaaaaaaa",
        "https://chat.example/api/v10/webhooks/12/hunter2-aaaa_aaaa-aaaa",
        "https://chat.example/bot12:hunter2aaaaaaaaaaaaaaaaa/send",
        "https://chat.example/hooks/catch/123456/hunter2/",
        f"https://chat.example/triggers/T01234567/123456789/{TOKEN}",
        f"https://chat.example/webhookb2/1-2@3-4/IncomingWebhook/{TOKEN.lower()}/5-6",
        f"https://maker.example/trigger/paid/with/key/{TOKEN}",
        f"https://hook.eu1.flows.example/{TOKEN.lower()}",
        f"https://flows.example/webhook/{UUID}-hunter2",
        f"https://shop.example/password/reset/{TOKEN}",
        "https://api.example/files/eyJhbGciOiJIUzI1NiJ9.eyJhIjoxfQ.hunter2/raw",
        "https://api.example/a;jsessionid=hunter2",
        "https://api.example/?next=https%3A%2F%2Fb.example%2F%3Ftoken%3Dhunter2",
        f"https://api.example/?url=https%3A%2F%2Fb.example%2Fhooks%2F{TOKEN}",
        "https://api.example/?next=https://b.example/?key=hunter2",
        "https://api.example/?next=https%253A%252F%252Fb.example%252F%253Ftoken%253Dhunter2",
        "https://api.example/?data=%7B%22password%22%3A%22hunter2%22%7D",
        f"https://api.example/in/{TOKEN}/events.json",
        f"https://api.example/?{TOKEN}",
    ],
)
def test_a_secret_in_a_url_enters_no_event_and_distinct_secrets_stay_distinct(url):
    (event,) = create(url, START, key=url).events
    assert b"hunter2" not in dump_event(event)[1]
    assert "hunter2" not in Reply(outcome="connection", detail=f"cannot reach {url} now").detail
    assert mask(url, b"ours") != mask(url.replace("hunter2", "hunter3"), b"ours")
    assert mask(mask(url, b"ours")) == mask_text(mask(url, b"ours")) == mask(url, b"ours")
    assert re.search(MAY_HOLD_SECRET, url)


@pytest.mark.parametrize(
    "url",
    [
        "https://api.example/?monkey=1&author=b&keyword=c&email=a@b.example",
        f"https://api.example/orders/{UUID}/items/AC{UUID.replace('-', '')}?customer_id={TOKEN}",
        f"https://api.example/users/user_{TOKEN[:27]}/How-To-Run-Python3-On-An-EC2-Box-In-2024",
        "https://api.example/rpc/GetCustomerAccountV2DetailsForBilling",
        f"https://api.example/workflows/{UUID}/ListAvailablePhoneNumbers",
        "https://api.example/webhooks/payment-intent-succeeded-v2/123456789012345678",
        "https://api.example/docs/sk-learn-model-selection",
    ],
)
def test_ids_and_words_in_a_url_are_kept(url):
    assert mask(url) == url


def test_a_url_can_still_be_spelled_as_format_2_stored_it():
    url = f"http://127.0.0.1:9/hooks/{TOKEN}?key="
    assert mask(url + "abc", UNKEYED) == url + "***cc4c29ee3369"
    assert mask(f"{url}abc&state={TOKEN}", UNKEYED).endswith(f"&state={TOKEN}")


def test_a_key_that_looks_like_a_token_can_be_read_back():
    assert create("https://api.example/", START, key=f"order:{TOKEN}").job.key == f"order:{TOKEN}"


def test_nobody_without_the_ledger_can_test_a_guess():
    def shown(ledger, pin):
        return ledger.enqueue(f"https://api.example/verify?otp={pin}").job.url

    with Ledger(":memory:") as one, Ledger(":memory:") as other:
        assert len({shown(one, 482913), shown(other, 482913), shown(one, 111111)}) == 3
        for masked in (shown(one, 1), mask_text("https://api.example/verify?otp=1")):
            with pytest.raises(InvalidInput, match="its secret is masked"):
                one.enqueue(masked)
    assert mask_text("GET /verify?otp=482913") == "GET /verify?otp=***"


@pytest.mark.parametrize(
    "shown",
    [
        "AuthError('Authorization: Bearer *** password=***')",
        "Authorization: Basic ***",
        "headers={'Authorization': '***', 'Accept': 'text/html'}",
        "[('x-api-key', '***'), ('accept', '*/*')]",
        '{"client_secret": "***", "max_tokens": 500}',
        r'body="{\"refresh_token\":\"***\",\"user\":\"ann\"}"',
        'Parameters: {"password"=>"***", "remember"=>"1"}',
        "<Password>***</Password>",
        "Server=db;Uid=ann;Pwd=***;Timeout=5",
        "DB_PASSWORD=*** exited with 1",
        "login failed, password: ***",
        "password  =\t*** db_pass=*** password2=*** SECRET_KEY_BASE: ***",
        r'{"url":"https:\/\/ann:***@api.example\/"}',
        "Invalid API key: ***. Check your settings",
        "Incorrect API key provided: ***.",
        "token *** has expired",
        "ran mysql --password *** and got 1",
        "curl -u ann:*** failed",
        "could not connect to postgresql://ann:***@db.example/shop: timeout expired",
        "(Caused by url: '/v1/a?token=***'), giving up",
    ],
)
@pytest.mark.parametrize("secret", ["hunter2", TOKEN])
def test_a_secret_in_text_is_known_by_its_context_and_nothing_else_goes(shown, secret):
    assert mask_text(shown.replace("***", secret)) == shown == mask_text(shown)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('{"tokens": ["abc", "def"], "max_tokens": 5}', '{"tokens": [***], "max_tokens": 5}'),
        ("password=p@ss,wo&rd;x user=ann", "password=*** user=ann"),
        ("password=a&b&user=ann", "password=***&user=ann"),
        ("dial ann:hunter2@tcp(db:3306)/shop", "dial ann:***@tcp(db:3306)/shop"),
        ("x-api-key: abcdefghijklmnop", "x-api-key: ***"),
        ("POST /with/key/dA-bC_defGH-ijkLMNopqr", "POST /with/key/***"),
        (f"bot1234567890:AA{TOKEN} failed", "*** failed"),
        ('{"mpin": "9988", "spin": "up"}', '{"mpin": "***", "spin": "up"}'),
        ("password: swordfish", "password: ***"),
        ('password="two words" user=ann', 'password="***" user=ann'),
        ("Cookie: theme=dark; sid=hunter2 was refused", "Cookie: *** was refused"),
        (f"charge with sk_live_{TOKEN} failed", "charge with *** failed"),
        (f"push as ghp_{TOKEN}: denied", "push as ***: denied"),
        (f"session={TOKEN} closed", "session=*** closed"),
        (f"the server refused acme_{TOKEN}", "the server refused acme_***"),
        (f'{{"value":"{TOKEN}"}}', '{"value":"***"}'),
        (f"Authorization: Acme-Key {UUID}", "Authorization: Acme-Key ***"),
        ("no route to postgres://ann:a/b#c@db/shop", "no route to postgres://ann:***@db/shop"),
    ],
)
def test_or_by_its_shape(text, shown):
    assert mask_text(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "Invalid signature: timestamp too old",
        "invalid password: too short",
        "password: required",
        "Failed to refresh token: invalid_grant",
        "could not get token: 503 Service Unavailable",
        "error fetching credentials: ConnectTimeoutError: timed out",
        "failed to get token: Post https://login.example/oauth2: EOF",
        "KeyError: 'customer'",
        "duplicate key=order-42, code=ECONNRESET",
        "SyntaxError: Unexpected token '<' in JSON",
        "Bearer token is missing; use Basic authentication.",
        "max_tokens=4096 token_type=bearer api_key=None",
        'FATAL: password authentication failed for user "shop"',
        f"Task shop.pay[{UUID}] retry: commit 9fceb02d0ae598e95dc970b74767f19372d61af8",
        "TokenExpiredError: jwt expired",
        "get token: oauth2: cannot fetch token: 400 Bad Request",
        "cannot read token: /var/run/secrets/token: no such file",
        "Invalid signature: SignatureDoesNotMatch",
        "Missing token: X-CSRF-Token",
        '{"error":"invalid_token","error_description":"It has expired"}',
        'Bearer error="invalid_token", error_description="It has expired"',
        '{"password": ["is too short (minimum is 8 characters)"], "token": "has expired"}',
        "invalid password: doesn't match",
        "bad signature: crypto/rsa: verification error",
        "GET https://api.example:8443/users/ann@mail.example failed",
    ],
)
def test_the_words_that_explain_an_error_are_kept(text):
    assert mask_text(text) == text


def test_private_text_loses_long_ids_and_keeps_hosts_and_settings():
    kept = "no route to cluster0-shard-00-01.db.example/?characterEncoding=utf8 for "
    assert mask_private(f"{kept}{UUID}.") == f"{kept}***."


PIECES = ["token", "password", "Bearer ", "://", "/hooks/", TOKEN, "a", *"=:?&@/ '\"\\,<>"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_masking_what_is_masked_reveals_and_breaks_nothing(text):
    once = mask_text(text)
    assert mask_text(once).count(TOKEN) <= once.count(TOKEN) <= text.count(TOKEN)


def test_a_message_can_be_rid_of_what_it_quotes():
    reply = '{"state": "failed", "name": "Zo\\u00eb Lee", "mail": "zoe@mail.example"}'
    message = "The job failed for Zoë Lee (zoe@mail.example)"
    assert without_quotes(message, reply) == "The job … for … (…)"
    assert without_quotes(message, reply, keep_plain=True) == "The job failed for … (…)"
