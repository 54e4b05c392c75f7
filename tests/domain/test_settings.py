"""A setting that cannot apply where it is given is refused, by name."""

import pytest

from retryledger import Config, HostLimits, InvalidInput, Kind, Policy
from retryledger.domain.policy import spelled_out


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Policy(max_attempts=0), "invalid policy: max_attempts"),
        (lambda: Policy.of(healthy_statuses=[404]), "`healthy_statuses` applies only to guards"),
        (lambda: Config(policy={"slow_gap": 1}), "`slow_gap` applies only to guards"),
        (lambda: Policy.of("guard", request_timeout=5), "`request_timeout` applies only to a work"),
        (lambda: Policy.of("guard", delays=[1, 2]), "`delays` applies only to a worker"),
        (lambda: Policy.of("guard", permanent=["timeout"]), "`permanent` applies only"),
        (lambda: Policy.of(delays=[1, 2], base_delay=5), "`delays` or `base_delay`, not both"),
        (lambda: Policy.of(max_attempts=None, circuit="1h"), "opens at `max_attempts`"),
        (lambda: Policy(delays=[1, 2], multiplier=3), "`delays` or `multiplier`, not both"),
        (lambda: Policy(max_attempts=None, classes={"timeout": {"circuit": 9}}), "opens at"),
        (lambda: Policy(permanent="timeout"), "permanent: give a list"),
        (lambda: HostLimits(circuit_open="1m"), "`circuit_open` needs `circuit_failures`"),
        (lambda: Config(hosts={"A.example": {}, "a.example.": {}}), "has a second entry"),
        (lambda: Config(hosts={"a.example:70000": {}}), "a.example:70000: name a host as"),
        (lambda: Kind(form={"id": "{ticket}"}), "{ticket} belongs in `poll`"),
        (lambda: Kind(headers={"Accept": "a", "accept": "b"}), "given twice"),
        (lambda: Kind(classify_poll=print), "`classify_poll` needs `poll`"),
        (lambda: Config(kinds={"a": Kind(timezone="Asia/Tokyo")}), "kinds.a: .*`timezone`"),
        (lambda: Config(kinds={"a": Kind(policy="guard", every="1h")}), "`every` applies only"),
        (lambda: Config(kinds={"a": Kind(policy="guard", sign="whsec_YQ")}), "`sign` cannot apply"),
    ],
)
def test_it_is_refused(make, cause):
    with pytest.raises(InvalidInput, match=cause):
        make()


def test_a_kind_with_a_guards_setting_is_a_guards():
    config = Config(kinds={"api": Kind(policy={"healthy_statuses": [404]}, url_budget=9)})
    assert (config.policy_for("api").guarded, config.policy_for().guarded) == (True, False)


@pytest.mark.parametrize(
    ("inherited", "own", "schedule"),
    [
        ({"cron": "@daily", "timezone": "Asia/Tokyo"}, {"every": "2h"}, (7200, None, "UTC")),
        ({"cron": "@daily", "timezone": "Asia/Tokyo"}, {"cron": False}, (None, None, "UTC")),
        ({"cron": "@daily"}, {"timezone": "Asia/Tokyo"}, (None, "@daily", "Asia/Tokyo")),
        ({"every": "2h"}, {"cron": "@daily"}, (None, "@daily", "UTC")),
        ({"every": "2h"}, {"cron": False}, (7200, None, "UTC")),
        ({"every": "2h"}, {"every": False}, (None, None, "UTC")),
    ],
)
def test_a_kind_replaces_or_turns_off_the_schedule_that_it_inherits(inherited, own, schedule):
    policy = Config(policy=inherited, kinds={"a": own}).policy_for("a")
    assert (policy.every, policy.cron, policy.timezone) == schedule


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (Policy.of("guard"), "slowed after 18 and held for up to 5 min at a time"),
        (Policy(max_attempts=5, free_tries=3), "first 3 at once and then waiting from 2 min up to"),
    ],
)
def test_a_policy_whose_first_tries_are_free_is_not_said_to_grow_from_no_wait(policy, words):
    assert words in spelled_out(policy)
