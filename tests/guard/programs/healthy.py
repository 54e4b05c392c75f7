"""Programs that work without a guard, and catch only what they would catch anyway."""

import asyncio
import json
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import aiohttp
import httpx
import requests
import tenacity
from stage import Api, blip, chat, completion, main, s3, together
from urllib3 import Retry


def client(**options):
    return httpx.Client(verify=False, **options)  # loading certificates would take most of the time


def retries_ten_times_a_second_through_a_blip():
    api, http = blip(2), client()
    while True:
        try:
            return http.get(api.url).raise_for_status().status_code
        except httpx.HTTPError:
            time.sleep(0.1)


def tries_each_of_many_mirrors_a_few_times():
    mirrors, http = [*(Api(lambda _: 503) for _ in range(12)), Api(lambda _: 200)], client()
    tries = ((number, api) for number, api in enumerate(mirrors) for _ in range(5))
    return next(number for number, api in tries if http.get(api.url).is_success)


def tries_twenty_times_with_no_wait():
    api = Api(lambda _: 500 if len(api.arrivals) < 20 else 200)

    @tenacity.retry(stop=tenacity.stop_after_attempt(20))
    def fetch():
        return urllib.request.urlopen(api.url).status

    return fetch()


def checks_for_each_object_before_putting_it():
    stored = set()

    def answer(request):
        stored.update([request.path] * (request.command == "PUT"))
        return 200 if request.path in stored else 404

    api, http = Api(answer), client()
    urls = [f"{api.url}/objects/{number}" for number in range(60)]
    return [[http.request(m, url).status_code for m in ("HEAD", "PUT", "HEAD")] for url in urls]


def polls_until_a_404_becomes_a_200():
    api = blip(4.5, 404)
    while (status := requests.get(f"{api.url}/report").status_code) == 404:
        time.sleep(1)
    return status


def threads_meet_one_expired_token():
    def answer(request):
        is_new = request.path == "/token" or request.headers["Authorization"] == "Bearer new"
        return (200, "new", {}) if is_new else 401

    api, http = Api(answer), client()

    def call(_):
        token = "old"
        while True:
            response = http.get(f"{api.url}/me", headers={"Authorization": f"Bearer {token}"})
            if response.status_code != 401:
                return response.status_code
            token = http.post(f"{api.url}/token").json()

    return together(call, range(30))


def another_tenant_calls_after_a_429():
    api = Api(lambda r: (429, {}, {"Retry-After": 600}) if "noisy" in str(r.headers) else 200)
    names = ("Authorization", "Cookie", "X-Tenant", "Stripe-Account", "User-Agent", "Accept")
    return [
        requests.get(api.url, headers={name: f"who={tenant}"}).status_code
        for name in names
        for tenant in ("noisy", "quiet")
    ]


def users_fall_back_to_another_model():
    import openai

    api = Api(lambda r: 503 if json.loads(r.body)["model"] == "large" else completion(r))
    ask = chat(api, max_retries=0)

    def answer(user):
        try:
            return ask(f"question {user}", "large")
        except openai.InternalServerError:
            return ask(f"question {user}", "small")

    return [answer(user) for user in range(40)]


def reads_back_off_from_a_quota():
    used = Counter()

    def answer(request):
        used[int(request.age)] += 1
        return 200 if used[int(request.age)] <= 20 else 429

    api, http = Api(answer), client()

    def read(number):
        for attempt in range(12):
            if http.get(f"{api.url}/stacks/{number}").status_code == 200:
                return True
            time.sleep(min(0.1 * 2**attempt, 1))
        return False

    return together(lambda first: [read(n) for n in range(first, 120, 12)], range(12))


def places_new_orders_after_an_outage():
    down = [True]
    api, http = Api(lambda _: 503 if down else 201), client()

    def order(number):
        return http.post(f"{api.url}/orders", json={"order": number}).status_code

    during = together(order, range(40))
    down.clear()
    return during + [order(number) for number in range(40, 80)]


def threads_look_up_a_key_that_is_then_created():
    created = threading.Event()
    api, http = Api(lambda _: 200 if created.is_set() else 404), client()
    threading.Timer(1, created.set).start()

    def stale_answers(_):
        while True:
            was_created = created.is_set()
            if http.get(f"{api.url}/keys/a").status_code == 200:
                return 0
            if was_created:
                return 1
            time.sleep(0.03)

    return together(stale_answers, range(8))


def a_one_threaded_server_has_one_failing_page():
    api, http = Api(lambda _: 503), client()

    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            tries = {"/weather": 1, "/stocks": 3}.get(self.path, 0)
            statuses = [http.get(api.url + self.path).status_code for _ in range(tries)]
            self.send_response(502 if statuses else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    site = HTTPServer(("127.0.0.1", 0), Pages)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    url, visitor = f"http://127.0.0.1:{site.server_port}", client()
    pages = ["/weather", "/"] * 50 + ["/stocks", "/"] * 20
    return [visitor.get(url + page).status_code for page in pages]


def times_out_waiting_for_aiohttps_pool():
    release = threading.Event()
    api = Api(lambda request: (request.path != "/slow" or release.wait(20)) and 200)

    async def run():
        limits = aiohttp.TCPConnector(limit=1), aiohttp.ClientTimeout(connect=1)
        async with aiohttp.ClientSession(connector=limits[0], timeout=limits[1]) as session:

            async def get(path):
                try:
                    async with session.get(api.url + path) as response:
                        return response.status
                except TimeoutError:
                    return "timeout"

            slow = asyncio.create_task(get("/slow"))
            await asyncio.to_thread(_until, lambda: api.arrivals)
            waited = await asyncio.gather(*(get("/item") for _ in range(30)))
            release.set()
            return [*waited, await slow, await get("/item")]

    return asyncio.run(run())


def a_batch_begins_with_bad_rows():
    api, http = Api(lambda request: 400 if json.loads(request.body) < 30 else 201), client()
    return [http.post(f"{api.url}/rows", json=row).status_code for row in range(60)]


def imports_rows_that_exist_already():
    api, http = Api(lambda _: 409), client()
    return [http.post(f"{api.url}/users", json=row).status_code for row in range(100)]


def waits_for_a_device_to_be_authorised():
    api = Api(lambda r: (400, {"error": "authorization_pending"}, {}) if r.age < 3 else 200)
    while (answer := requests.post(f"{api.url}/token", data={"code": "c"}).json()).get("error"):
        time.sleep(0.1)
    return answer


def spins_for_a_lock():
    api, http = blip(1.5, 423), client()
    while http.put(f"{api.url}/locks/a").status_code == 423:
        pass
    return "locked"


def writers_race_with_if_match():
    state, lock = [0], threading.Lock()

    def answer(request):
        with lock:
            if request.command == "PUT":
                if int(request.headers["If-Match"]) != state[0]:
                    return 412
                state[0] += 1
            return 200, state[0], {}

    api, http = Api(answer), client()

    def add(_):
        while True:
            version = str(http.get(api.url).json())
            if http.put(api.url, headers={"If-Match": version}).status_code == 200:
                return

    together(add, range(12))
    return state


def signs_in_with_digest_each_time():
    challenge = {"WWW-Authenticate": 'Digest realm="r", nonce="n", qop="auth"'}
    api = Api(lambda request: 200 if request.headers["Authorization"] else (401, {}, challenge))
    http = client()
    return [http.get(api.url, auth=httpx.DigestAuth("u", "p")).status_code for _ in range(40)]


def posts_forms_that_redirect():
    api, http = Api(lambda _: (303, {}, {"Location": "/form"})), client()
    return [http.post(f"{api.url}/form", data={"n": n}).status_code for n in range(60)]


def retries_a_503_that_overstates_its_wait():
    api = Api(lambda request: (503, {}, {"Retry-After": 120}) if request.age < 2 else 200)
    while (status := requests.get(api.url).status_code) != 200:
        time.sleep(0.1)
    return status


def an_sdk_waits_as_it_is_told():
    api = Api(lambda r: (429, {}, {"Retry-After": 3}) if r.age < 2.9 else completion(r))
    return chat(api)("hello")


def tasks_retry_through_a_blip_with_their_own_time_limit():
    api = blip(2)

    async def fetch(session, number):
        for _ in range(8):
            async with asyncio.timeout(3), session.get(f"{api.url}/items/{number % 3}") as response:
                if response.ok:
                    return response.status
            await asyncio.sleep(0.5)
        return None

    async def run():
        async with aiohttp.ClientSession() as session:
            return await asyncio.gather(*(fetch(session, number) for number in range(30)))

    return asyncio.run(run())


def posts_orders_five_at_a_time_during_an_outage():
    api = Api(lambda _: 503)

    async def post(session, order):
        async with session.post(f"{api.url}/orders", json=order) as response:
            return response.status

    async def run():
        async with aiohttp.ClientSession() as session:
            groups = (range(first, first + 5) for first in range(0, 200, 5))
            return [await asyncio.gather(*(post(session, n) for n in it)) for it in groups]

    return asyncio.run(run())


def tasks_take_turns_under_a_semaphore():
    api = Api(lambda _: 500)

    async def get(session, turn):
        async with turn, session.get(api.url) as response:
            return response.status

    async def run():
        async with aiohttp.ClientSession() as session:
            turn = asyncio.Semaphore(1)
            done, _ = await asyncio.wait(
                [asyncio.create_task(get(session, turn)) for _ in range(60)]
            )
            return [each.result() for each in done]

    return asyncio.run(run())


def a_bare_asyncio_server_has_one_failing_command():
    api = Api(lambda _: 503)

    async def serve(_, writer):
        async with aiohttp.request("GET", api.url) as response:
            writer.write(b"%d" % response.status)
        writer.close()

    async def visit(address):
        reader, writer = await asyncio.open_connection(*address)
        answer = await reader.read()
        writer.close()
        return int(answer)

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as site:
            return [await visit(site.sockets[0].getsockname()) for _ in range(60)]

    return asyncio.run(run())


def polls_ten_reports_until_all_exist():
    api, waiting = blip(3.2, 404), range(10)
    while waiting := [n for n in waiting if not requests.get(f"{api.url}/reports/{n}").ok]:
        time.sleep(0.5)
    return "done"


def checks_short_links_that_lead_to_missing_pages():
    def answer(request):
        _, step, number = request.path.split("/")
        onward = {"short": "track", "track": "page"}.get(step)
        return (302, {}, {"Location": f"/{onward}/{number}"}) if onward else 404

    api, http = Api(answer), client(follow_redirects=True)
    return [http.get(f"{api.url}/short/{number}").status_code for number in range(40)]


def imports_stamped_rows_that_exist_already():
    api, http = Api(lambda _: 409), client()
    rows = ({"timestamp": time.time(), "user": number} for number in range(60))
    return [http.post(f"{api.url}/users", json=row).status_code for row in rows]


def _until(condition):
    while not condition():
        time.sleep(0.01)


# Each of these is written from a public report, on GitHub, of a breaker that got in the way.


def oversized_prompts_come_before_a_good_one():
    """sgl-project/sglang#25811"""
    import openai

    api = Api(lambda request: 400 if len(request.body) > 500 else completion(request))
    ask, answers = chat(api), []
    for text in [*("long " * size for size in range(200, 215)), "short"]:
        try:
            answers.append(ask(text))
        except openai.BadRequestError:
            answers.append("too long")
    return answers


def looks_up_customers_that_do_not_exist():
    """yammer/circuitbox#45"""
    api, session = Api(lambda r: 200 if r.path.endswith("=99") else 404), requests.Session()
    return [session.get(f"{api.url}/customers", params={"id": n}).status_code for n in range(100)]


def s3_answers_403_for_missing_keys():
    """HubSpot/S3Decorators#2"""
    bucket, found = s3(Api(lambda request: 200 if request.path.endswith("/59") else 403)), []
    for number in range(60):
        try:
            found.append(bool(bucket.head_object(Bucket="cache", Key=f"parts/{number}")))
        except bucket.exceptions.ClientError as error:
            found.append(error.response["Error"]["Code"])
    return found


def prefers_a_provider_that_is_throttled_for_a_moment():
    """rpcplane/rpc-plane#18"""
    first = Api(lambda _: 429 if len(first.arrivals) <= 40 else 200)
    second, http = Api(lambda _: 200), client()
    return [
        next(n for n, api in enumerate((first, second)) if http.post(api.url, json=1).is_success)
        for _ in range(60)
    ]


def moves_to_the_next_key_on_a_429():
    """coder/coder#24701"""
    api = Api(lambda r: 200 if r.headers["X-Api-Key"] == "c" else (429, {}, {"Retry-After": 300}))
    http = client()
    return [
        next(key for key in "abc" if http.get(api.url, headers={"X-Api-Key": key}).is_success)
        for _ in range(30)
    ]


def many_callers_return_together_after_an_outage():
    """afreidah/s3-orchestrator#1472"""
    down = [True]
    api, http = Api(lambda _: 500 if down else time.sleep(0.2) or 200), client()
    during = together(lambda _: http.get(f"{api.url}/object").status_code, range(40))
    down.clear()
    return during + together(lambda _: http.get(f"{api.url}/object").status_code, range(20))


def every_backend_fails_at_once():
    """afreidah/s3-orchestrator#270"""
    backends, http = [blip(2) for _ in range(3)], client()
    while not any(http.put(f"{each.url}/object").is_success for each in backends):
        time.sleep(0.05)
    return "stored"


def waits_for_a_backend_to_start():
    """turnstonelabs/turnstone#152"""
    api = Api(lambda _: 200, starts_in=2)
    while True:
        try:
            return urllib.request.urlopen(f"{api.url}/health").status
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ConnectionRefusedError):
                raise
            time.sleep(0.02)


def meets_an_error_now_and_then():
    """App-vNext/Polly#41"""
    api, http = Api(lambda _: 500 if len(api.arrivals) % 5 == 0 else 200), client()
    return [http.get(api.url).status_code for _ in range(200)]


def needs_three_tries_for_every_call():
    """vert-x3/vertx-circuit-breaker#24"""
    api, session = Api(lambda _: 502 if len(api.arrivals) % 3 else 200), requests.Session()
    adapter = requests.adapters.HTTPAdapter(max_retries=Retry(3, status_forcelist=[502]))
    session.mount("http://", adapter)
    return [session.get(api.url).status_code for _ in range(40)]


def one_node_of_three_is_down():
    """couchbase/couchbase-net-client#177"""
    nodes, http = [Api(lambda _: 200), Api(lambda _: 500), Api(lambda _: 200)], client()
    return [http.get(f"{nodes[key % 3].url}/docs/{key}").status_code for key in range(120)]


def users_give_urls_that_lead_nowhere():
    """ruhex/BGPLite#425"""
    api, http, dead, results = Api(lambda _: 200), client(), Api(None, starts_in=600), []
    paths = [f"/{a}{b}/list.txt" for a in "ghjklm" for b in "aeiouy"]
    for url in [*(dead.url + path for path in paths), api.url]:
        try:
            results.append(http.get(url).status_code)
        except httpx.ConnectError:
            results.append("unreachable")
    return results


def long_polls_time_out_until_there_is_news():
    """sonichi/sutando#2922"""
    api = Api(lambda request: (request.age < 4 and time.sleep(1)) or (200, "news", {}))
    while True:
        try:
            return requests.get(f"{api.url}/tasks", timeout=(5, 0.15)).json()
        except requests.ReadTimeout:
            continue


def cancels_queries_that_nobody_waits_for():
    """ReliablyObserve/loki-vl-proxy#80"""
    api = Api(lambda request: (request.path != "/query?q=last" and time.sleep(2)) or 200)

    async def run():
        async with httpx.AsyncClient(verify=False) as http:
            for number in range(40):
                query = asyncio.create_task(http.get(f"{api.url}/query?q={number}"))
                await asyncio.sleep(0.02)
                query.cancel()
            return (await http.get(f"{api.url}/query?q=last")).status_code

    return asyncio.run(run())


def checks_its_licence_too_early_while_starting():
    """metabase/metabase#65295"""
    ready = []
    api = Api(lambda _: 200 if ready else 503)
    early = [requests.get(f"{api.url}/licence").status_code for _ in range(12)]
    ready.append(True)
    return [*early, requests.get(f"{api.url}/licence").status_code]


def refreshes_fail_together_and_then_succeed():
    """vellum-ai/vellum-assistant#8576"""
    api, http = blip(1, 502), client()

    @tenacity.retry(stop=tenacity.stop_after_attempt(5), wait=tenacity.wait_fixed(0.5))
    def refresh(_):
        return http.post(f"{api.url}/token", data={"refresh": "r"}).raise_for_status().status_code

    return together(refresh, range(25))


def sends_each_message_though_attachments_fail():
    """vellum-ai/vellum-assistant#22332"""
    api, http = Api(lambda r: 500 if r.path == "/attachments" else 200), client()
    paths = ("/attachments", "/messages")
    return [[http.post(api.url + path).status_code for path in paths] for _ in range(60)]


def an_agent_walks_down_its_list_of_models():
    """ZaxbyHub/opencode-swarm#599"""
    import openai

    statuses = {"a": 429, "b": 503}
    api = Api(lambda r: statuses.get(json.loads(r.body)["model"]) or completion(r))
    ask = chat(api, max_retries=0)

    def step():
        for model in "abc":
            try:
                return ask("go on", model)
            except openai.APIStatusError:
                continue
        return None

    return [step() for _ in range(15)]


def a_short_blip_comes_early_in_a_long_run():
    """NuGuardAI/nuguard#446"""
    api = Api(lambda _: 503 if 3 < len(api.arrivals) <= 9 else (200, b"", {}))
    bucket = s3(api, tries=8)
    return [bool(bucket.put_object(Bucket="runs", Key="log", Body=b"%d" % n)) for n in range(5)]


def one_users_commands_time_out():
    """Expensify/Bedrock-PHP#267"""
    api, http = Api(lambda r: (r.headers["Cookie"] == "u=1" and time.sleep(3)) or 200), client()

    def command(user):
        try:
            return http.post(api.url, headers={"Cookie": f"u={user}"}, timeout=1.5).status_code
        except httpx.ReadTimeout:
            return "timeout"

    return [*together(command, [1] * 25), command(2)]


def a_cache_miss_follows_an_outage():
    """getnora-io/nora#614"""
    statuses = [502] * 15 + [404, 404, 200]
    api, http = Api(lambda _: statuses[len(api.arrivals) - 1]), client()
    return [http.get(f"{api.url}/blobs/a").status_code for _ in statuses]


def one_shard_is_overloaded():
    """istio/istio.io#15772"""
    api, http = Api(lambda r: 200 if int(r.path.split("/")[-1]) % 4 else 503), client()
    return [http.get(f"{api.url}/accounts/{number}").status_code for number in range(120)]


if __name__ == "__main__":
    main(globals())
