"""Loops that never end by themselves. Each gives the requests that arrived in its first 5 s."""

import asyncio
import itertools
import secrets
import time
import urllib.request
import uuid
from contextlib import suppress

import aiohttp
import httpx
import httpx2
import requests
import tenacity
import urllib3
from stage import Api, chat, main, s3


def _client(library=httpx, **options):
    return library.Client(verify=False, **options)


def _is_over(api):
    return bool(api.arrivals) and time.monotonic() - api.arrivals[0] > 5


def _count(api):
    return sum(at - api.arrivals[0] < 5 for at in api.arrivals)


def _spin(api, call):
    while not _is_over(api):
        with suppress(Exception):
            call()  # the line that loops
    return _count(api)


def _spin_async(api, new_client, call):
    async def spin():
        async with new_client() as http:
            while not _is_over(api):
                with suppress(Exception):
                    await call(http)

    asyncio.run(spin())
    return _count(api)


def _hanging():
    return Api(lambda _: time.sleep(1) or 200)


def the_same_500():
    api, http = Api(lambda _: 500), _client(httpx2)
    return _spin(api, lambda: http.post(api.url, json={}))


def a_new_nonce_in_each_body():
    api, http = Api(lambda _: 400), _client()
    return _spin(api, lambda: http.post(f"{api.url}/token", json={"nonce": uuid.uuid4().hex}))


def a_new_nonce_in_each_body_meets_a_conflict():
    api, http = Api(lambda _: 409), _client()
    return _spin(api, lambda: http.post(api.url, json={"user": 7, "nonce": uuid.uuid4().hex}))


def a_new_timestamp_in_each_form_is_not_found():
    api = Api(lambda _: 404)
    return _spin(api, lambda: requests.post(api.url, data={"ts": time.time(), "user": 7}))


def a_new_id_in_each_path():
    api = Api(lambda _: 500)
    return _spin(api, lambda: requests.put(f"{api.url}/orders/{uuid.uuid4()}"))


def a_short_random_name_in_each_path():
    api, http = Api(lambda _: 500), _client()
    return _spin(api, lambda: http.put(f"{api.url}/files/{secrets.token_urlsafe(12)}"))


def a_404_with_a_cache_buster():
    api = Api(lambda _: 404)
    return _spin(api, lambda: urllib.request.urlopen(f"{api.url}/app.js?_={time.time()}"))


def a_page_that_redirects_to_itself():
    api, http = Api(lambda _: (302, {}, {"Location": "/login"})), _client(follow_redirects=True)
    return _spin(api, lambda: http.get(f"{api.url}/login"))


def two_pages_that_redirect_to_each_other():
    api = Api(lambda request: (302, {}, {"Location": "/a" if request.path == "/b" else "/b"}))
    return _spin(api, lambda: requests.get(f"{api.url}/a"))


def each_redirect_leads_to_a_new_session():
    api = Api(lambda _: (302, {}, {"Location": f"/sessions/{uuid.uuid4()}"}))
    return _spin(api, lambda: urllib.request.urlopen(f"{api.url}/sessions/1"))


def a_redirect_to_a_failing_page():
    api = Api(lambda request: (301, {}, {"Location": "/new"}) if request.path == "/old" else 500)
    return _spin(api, lambda: requests.get(f"{api.url}/old"))


def digest_with_a_wrong_password():
    def challenge(_):
        return (
            401,
            {},
            {"WWW-Authenticate": f'Digest realm="r", nonce="{uuid.uuid4()}", qop="auth"'},
        )

    api, auth = Api(challenge), requests.auth.HTTPDigestAuth("u", "wrong")
    return _spin(api, lambda: requests.get(api.url, auth=auth))


def a_new_token_that_is_never_accepted():
    api, http = Api(lambda r: (200, uuid.uuid4().hex, {}) if r.path == "/token" else 401), _client()

    def call():
        token = http.post(f"{api.url}/token").json()
        http.get(f"{api.url}/me", headers={"Authorization": f"Bearer {token}"})

    return _spin(api, call)


def tries_that_end_by_asyncio_timeout():
    api = _hanging()

    async def call(http):
        async with asyncio.timeout(0.08):
            await http.get(api.url)

    return _spin_async(api, lambda: httpx.AsyncClient(verify=False), call)


def tries_that_end_by_wait_for():
    api = _hanging()
    return _spin_async(
        api, aiohttp.ClientSession, lambda http: asyncio.wait_for(http.get(api.url), 0.08)
    )


def time_limits_on_each_try_and_on_the_whole():
    api = Api(lambda _: 503)

    async def spin():
        async with asyncio.timeout(5), aiohttp.ClientSession() as session:
            while True:
                await asyncio.wait_for(session.get(api.url), 4)

    with suppress(TimeoutError):
        asyncio.run(spin())
    return _count(api)


def a_gather_for_each_try():
    api = Api(lambda _: 503)
    return _spin_async(api, aiohttp.ClientSession, lambda http: asyncio.gather(http.get(api.url)))


def a_shielded_task_for_each_try():
    api = Api(lambda _: 503)

    async def call(http):
        await asyncio.wait([asyncio.shield(http.get(api.url))], timeout=20)

    return _spin_async(api, lambda: httpx.AsyncClient(verify=False), call)


def aiohttp_with_a_429():
    api = Api(lambda _: 429)
    return _spin_async(api, aiohttp.ClientSession, lambda http: http.get(api.url))


def a_new_event_loop_for_each_try():
    api = Api(lambda _: 503)

    async def once():
        async with aiohttp.request("GET", api.url):
            pass

    return _spin(api, lambda: asyncio.run(once()))


def tenacity_with_no_stop():
    api, http = Api(lambda _: 503), _client()

    @tenacity.retry(stop=lambda _: _is_over(api), retry_error_callback=lambda _: None)
    def charge():
        http.post(api.url).raise_for_status()

    charge()
    return _count(api)


def failing_over_between_three_hosts():
    apis, http = [Api(lambda _: 503) for _ in range(3)], _client()
    for api in apis:
        api.arrivals = apis[0].arrivals
    turns = itertools.cycle(apis)
    return _spin(apis[0], lambda: http.get(next(turns).url))


def recursion():
    api = Api(lambda _: 502)

    def fetch(depth):
        if not (requests.get(api.url).ok or _is_over(api) or depth > 200):
            fetch(depth + 1)

    fetch(0)
    return _count(api)


def urllib3s_own_retries_in_a_loop():
    api, pool = Api(lambda _: 503), urllib3.PoolManager()
    retry = urllib3.Retry(5, status_forcelist=[503])
    return _spin(api, lambda: pool.request("GET", api.url, retries=retry))


def boto3_in_a_loop():
    api = Api(lambda _: 403)
    bucket = s3(api)
    return _spin(api, lambda: bucket.put_object(Bucket="logs", Key="a", Body=uuid.uuid4().bytes))


def the_openai_sdk_in_a_loop():
    api = Api(lambda _: 400)
    ask = chat(api)
    return _spin(api, lambda: ask(str(time.time())))


def a_short_sleep_between_tries():
    api, http = Api(lambda _: 422), _client()
    return _spin(api, lambda: (http.post(api.url, json=time.time()), time.sleep(0.05)))


if __name__ == "__main__":
    main(globals())
