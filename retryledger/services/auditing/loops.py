"""The loops and storms among an audit's submissions, judged as a log's are."""

from dataclasses import replace
from pathlib import Path

from retryledger.adapters.config.settings import load_policy
from retryledger.adapters.files.disk import REPORT, check_destination
from retryledger.adapters.store.queries.scopes import submissions_in
from retryledger.adapters.store.queries.submissions import slowings, to_judge
from retryledger.projections.audit.questions import Scope
from retryledger.projections.loops.analysis import Analysis, analyse
from retryledger.projections.loops.frames import frame_of
from retryledger.projections.loops.thresholds import Thresholds
from retryledger.services.auditing.gaps import unseen_by
from retryledger.services.context import Context
from retryledger.services.logs.html_report import write_report


def find(
    context: Context,
    scope: Scope,
    thresholds: Thresholds,
    policy: str | None,
    *,
    report: Path | None,
    top: int,
) -> Analysis:
    """Each kind is simulated under its own policy, unless `policy` names another."""
    config, ledger = context.config, context.store.backend.name
    if report:
        check_destination(report, REPORT)
    chosen = load_policy(policy) if policy else config.policy_for()
    own = None if policy else {kind: config.policy_for(kind) for kind in config.kinds}
    frame, slowed, unseen = context.store.read(
        lambda t: (
            frame_of(to_judge(t.session, submissions_in(t.session, scope))),
            slowings(t.session, scope.since, scope.until),
            unseen_by("the search for loops", t.session, scope),
        )
    )
    analysis = analyse(frame, chosen, thresholds, by_kind=own, slowings=slowed)
    analysis = replace(analysis, warnings=(*analysis.warnings, *unseen))
    if report:
        limits = [f"whose {name} is {' or '.join(each)}" for name, each in scope.filters.items()]
        notes = [f"Only submissions {it} are counted." for it in (scope.period, *limits) if it]
        write_report(report, frame, analysis, sources=[ledger], top=top, notes=notes, policy=chosen)
    return analysis
