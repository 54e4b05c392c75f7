import random

import pytest

from retryledger import InvalidInput, Policy, Scenario, bound, simulate
from retryledger.adapters.config.settings import load_config
from retryledger.adapters.files.scenario_json import load_scenario, write_scenario
from retryledger.adapters.logs.options import ReadOptions
from retryledger.domain.policy import spelled_out
from retryledger.projections.recommendation.search import recommend
from retryledger.projections.recommendation.storm_scenarios import storm_scenario
from retryledger.services.logs.log_replay import investigate


def outage(seconds, status=503):
    phases = [{"status": status}, {"at": seconds, "status": 200}]
    return Scenario(phases=phases, successes=[seconds], duration="400d")


def policy_of(found):
    return Policy.of("default", **found["recommended"]["settings"])


def analysed(path):
    return investigate([path], ReadOptions(), Policy()).analysis


def storm(jobs, tries, seconds):
    """Jobs that arrive evenly during an outage, and each retry at 1, 2, 4... seconds."""
    for number in range(jobs):
        for attempt in range(tries):
            at = number * seconds / jobs + 2**attempt - 0.99
            yield at, f"/orders/{number}", 503 if at < seconds else 200
            if at >= seconds:
                break


def test_905_requests_from_5_jobs_become_at_most_100_with_none_given_up(outage_log, command):
    found = command("recommend", outage_log, "--json")
    best = found["recommended"]
    assert (found["observed"], found["jobs"], best["given_up"], best["delayed"]) == (905, 5, 0, 5)
    assert best["simulated"] + best["after_log"] == 20
    assert best["delay"] <= 1800
    lossless = [each for each in found["candidates"] if not each["given_up"]]
    assert best["simulated"] == min(each["simulated"] for each in lossless)
    assert any(each["given_up"] for each in found["candidates"])
    assert any(each["delay"] < best["delay"] for each in lossless)
    assert simulate(outage(5400), policy_of(found)).state == "succeeded"

    text = command("recommend", outage_log)
    assert text.startswith("Recommended: 6 attempts, waiting 5 min, then twice as long each time")
    assert "one log is one sample" in text
    assert "at least 181 attempts, waiting 10 s each time (high confidence" in text


def test_replay_gets_the_same_figures_from_the_pasted_toml(outage_log, command, tmp_path):
    best = command("recommend", outage_log, "--json")["recommended"]
    (tmp_path / "p.toml").write_text(command("recommend", outage_log, "--for", "toml"))
    what_if = command("replay", outage_log, "--policy", tmp_path / "p.toml", "--json")["what_if"]
    assert (what_if["simulated"], what_if["given_up"]) == (best["simulated"], 0)
    assert recommend(analysed(outage_log)).recommended.settings == best["settings"]


@pytest.mark.parametrize(
    ("seconds", "status"),
    [(2, 500), (45, 429), (700, 403), (700, 410), (5 * 3600, 404), (4 * 86_400, 503)],
)
def test_any_outage_is_outlasted_three_times_over(log, seconds, status):
    rows = [(seconds * n / 200, "/orders/1", status if n < 200 else 200) for n in range(201)]
    best = recommend(analysed(log(rows))).recommended
    assert (best.given_up, best.total <= 12) == (0, True)
    assert best.delay <= max(seconds, 10) * 1.1
    assert simulate(outage(3 * seconds, status), best.policy).state == "succeeded"


@pytest.mark.parametrize(
    ("quota", "most", "period"),
    [("24/24h", 24, 86_400), ("3/24h", 3, 86_400), ("1/d", 1, 86_400), ("2/1h", 2, 3600)],
)
def test_a_quota_holds_even_if_the_server_never_recovers(outage_log, command, quota, most, period):
    found = command("recommend", outage_log, "--quota", quota, "--json")
    assert found["recommended"]["given_up"] == 0
    assert f"within the quota of {most} in" in found["notes"][0]
    assert ("why the waits are this long" in found["notes"][0]) == (most < 24)
    for each in found["candidates"]:
        down = Scenario(phases=[{"status": 500}], duration="30d")
        sent = [s.at for s in simulate(down, Policy.of("default", **each["settings"])).sends]
        assert all(b - a >= period for a, b in zip(sent, sent[most:], strict=False))
    if most == 3:
        assert bound(policy_of(found), replies=["http_5xx"]).max_submissions <= 3


def test_a_log_with_no_recovery_says_that_it_cannot_tell(log, command):
    path = log((60 * n, "/orders/1", 500) for n in range(100))
    assert "cannot tell how long" in command("recommend", path)
    found = command("recommend", path, "--outlast", "2d", "--json")
    assert simulate(outage(2 * 86_400), policy_of(found)).state == "succeeded"


def test_repeats_after_success_are_merged_which_no_library_can_do(log, command):
    path = log((60 * n, "/optimize?url=https://shop.example/", 200) for n in range(180))
    found = command("recommend", path, "--for", "celery", "--json")
    assert (found["recommended"]["simulated"], found["recommended"]["given_up"]) == (3, 0)
    assert any("Merging repeats" in limit for limit in found["cannot_express"])


def test_a_storm_is_outlasted_as_a_whole_and_gets_a_circuit(log, command, tmp_path):
    path = log(storm(jobs=40, tries=6, seconds=600))
    found = command("recommend", path, "--for", "toml", "--json")
    best = found["recommended"]
    assert (found["jobs"], best["given_up"]) == (40, 0)
    assert best["simulated"] + best["after_log"] < 0.6 * found["observed"]
    assert best["outlasts"] >= 1800
    (tmp_path / "p.toml").write_text(found["code"])
    assert load_config(tmp_path / "p.toml").hosts["api.example"].circuit_failures == 20

    write_scenario(storm_scenario(analysed(path).storm_cases[0]), tmp_path / "storm.json")
    saved = load_scenario(tmp_path / "storm.json")
    assert (len(saved.jobs), saved.observed) == (40, found["observed"])
    assert [phase.status for phase in saved.phases] == [503, 200]
    assert simulate(saved, policy_of(found)).submissions == best["simulated"]


def test_scattered_failures_are_not_taken_for_one_long_outage(log):
    chance = random.Random(1)
    rows = [
        (20 * n + at, f"/orders/{n}", 200 if at == 7 else 503)
        for n in range(100)
        for at in (0, 1, 3, 7)[: chance.choice((3, 4, 4, 4))]
    ]
    assert recommend(analysed(log(rows))).outage < 120


def test_loops_inside_a_storm_are_counted_once(log):
    rows = [
        (at, f"/orders/{n}", 503 if at < 300 else 200)
        for n in range(12)
        for at in range(0, 301, 10)
    ]
    analysis = analysed(log(rows))
    assert (len(analysis.loops), len(analysis.storms)) == (12, 1)
    assert recommend(analysis).observed == len(rows)


def test_figures_from_a_sample_are_near_the_whole(log):
    analysis = analysed(log(storm(jobs=200, tries=6, seconds=600)))
    brief, whole = recommend(analysis), recommend(analysis, thorough=True)
    assert (brief.sampled, whole.sampled) == (60, None)
    assert brief.recommended.settings == whole.recommended.settings
    assert brief.recommended.total == pytest.approx(whole.recommended.total, rel=0.05)


def test_a_healthy_log_needs_nothing(log, command):
    path = log((n, f"/orders/{n}", 200) for n in range(20))
    assert command("recommend", path, "--json")["recommended"] is None
    with pytest.raises(InvalidInput, match="nothing to recommend"):
        command("recommend", path, "--for", "toml")


def test_failures_that_are_no_loop_are_not_passed_over_in_silence(log, command):
    path = log((60 * 2**n, "/orders/1", 500) for n in range(12))
    assert "says why 12 repeated requests are no loop" in command("recommend", path)


def test_a_log_with_no_identity_is_refused(log, command):
    with pytest.raises(InvalidInput, match=r"no identity for the 400 requests .* --key"):
        command("recommend", log((2 * n, "/v1/chat/completions", 500) for n in range(400)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--for", "resque"], "choose from toml, tenacity"),
        (["--quota", "24"], "--quota: .* a count and a period"),
        (["--quota", "0/1h"], "a count and a period"),
        (["--quota", "1/36500d"], "at most 365 days"),
        (["--outlast", "soon"], "--outlast: .* not a duration"),
        (["--outlast", "9000d"], "at most 365 days"),
    ],
)
def test_a_bad_option(outage_log, command, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        command("recommend", outage_log, *options)


@pytest.mark.parametrize(
    ("preset", "words"),
    [
        ("default", "3 attempts, waiting 2 min and 4 min; at most 24 a day for each job"),
        ("delivery", "17 attempts, waiting 2 min, then twice as long each time, up to 8 h"),
        ("webhook", "10 attempts, with waits that grow from 5 s to 1 d"),
        ("rapidload-legacy", "unlimited attempts, waiting 1 min each time; Retry-After is ignored"),
    ],
)
def test_a_policy_is_spelled_out(preset, words):
    assert spelled_out(Policy.of(preset)).startswith(words)


def test_a_final_status_that_never_passed_is_not_retried(log, command):
    text = command("recommend", log((10 * n, "/orders/1", 404) for n in range(100)))
    assert "It sends 1 request in place of 100." in text
    assert "It does not retry status 404" in text
    assert "--outlast" not in text
    assert "patient" not in text


def test_thousands_of_repeats_are_thinned_to_nearly_the_same_figures(log):
    analysis = analysed(log((2 * n, "/run?url=https://shop.example/", 200) for n in range(6000)))
    best, whole = recommend(analysis).recommended, analysis.cases[0].simulation
    assert best.simulated == whole.submissions
    assert best.delayed == pytest.approx(whole.delayed, rel=0.01)


def test_a_loop_that_no_retry_makes_gets_its_own_change_and_no_settings(log, command):
    path = log((30 * n, "/health", 404, {"method": "GET"}) for n in range(100))
    assert "Change: add the route" in command("recommend", path)
    with pytest.raises(InvalidInput, match="add the route"):
        command("recommend", path, "--for", "tenacity")
