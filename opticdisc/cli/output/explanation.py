"""Formatting the explanation of a photograph's result."""

import math
from collections.abc import Iterator

from opticdisc.cli.output.cells import escape_text, format_table, format_timestamp
from opticdisc.orchestrator.rerun.policy_names import format_versioned_name
from opticdisc.orchestrator.review.explanation import CascadeTrace, Explanation
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.results import PhotographResult


def _format_number(value: float | None, format_spec: str = ".3f") -> str:
    return "-" if value is None or math.isnan(value) else format(value, format_spec)


def format_explanation(explanation: Explanation) -> Iterator[str]:
    result, cascade = explanation.result, explanation.cascade
    yield escape_text(f"Status: {result.status}" + (f" ({result.reason})" if result.reason else ""))
    if result.cdr is not None:
        interval = (
            f", 90% interval {_format_number(result.cdr_low)} to {_format_number(result.cdr_high)}"
        )
        cup = result.cup_model_version or result.cup_source
        yield f"CDR: {result.cdr:.3f}{'' if result.cdr_low is None else interval}; cup: {cup}"
    if result.person:
        disc = f", with the disc of: {result.method}" if result.method else ""
        timestamp = format_timestamp(result.decided_at)
        yield f"Decided by {escape_text(result.person)} on {timestamp}{disc}."
        yield "No policy or model replaces that." + (" Before it:" if cascade else "")
    elif result.decided_at:
        yield f"Decided: {format_timestamp(result.decided_at)}"
    if explanation.previews and explanation.previews.locator_version:
        yield f"Locator: {explanation.previews.locator_version}"
    if cascade:
        yield from _format_cascade(cascade)
    if explanation.earlier_decisions:
        yield "\nEarlier decisions, newest first:"
        rows = [_get_decision_cells(*pair) for pair in reversed(explanation.earlier_decisions)]
        yield from format_table(
            [("when", "by", "status", "method", "model", "CDR", "reason"), *rows]
        )


def _format_cascade(cascade: CascadeTrace) -> Iterator[str]:
    policy = cascade.policy
    yield f"Policy: {escape_text(format_versioned_name(policy))}\n"
    rows = [("method", "confidence", "threshold", "CDR", "model", "")]
    for method_summary in cascade.method_summaries:
        configured_threshold = policy.thresholds.get(method_summary.method)
        # Three digits could show a confidence just below its threshold as equal to it.
        format_spec = (
            ".7f" if abs(method_summary.confidence - method_summary.threshold) < 0.001 else ".3f"
        )
        confidence = _format_number(method_summary.confidence, format_spec) + (
            f" ({method_summary.band})" if method_summary.band else ""
        )
        threshold = _format_number(method_summary.threshold, format_spec) + (
            f" ({configured_threshold})" if isinstance(configured_threshold, str) else ""
        )
        rows.append(
            (
                method_summary.method,
                confidence,
                threshold,
                _format_number(method_summary.cdr),
                method_summary.model_version,
                method_summary.outcome,
            )
        )
    yield from format_table(rows)
    yield f"\n{cascade.selection_reason}"
    risks = (
        ("disc", cascade.disc_risk, policy.review.max_disc_risk),
        ("CDR", cascade.cup_risk, policy.review.max_cup_risk),
    )
    for subject, risk, limit in risks:
        if not math.isnan(risk):
            yield f"Chance that the {subject} is far off: {risk:.1%} (review above {limit:.1%})."
    if not math.isnan(cascade.cup_risk):
        yield f"Chance that either is, allowing for graders' habits: {cascade.doubt:.1%}."
        yield "A CDR outside {:g} to {:g} goes to review too.".format(*policy.review.cdr_range)


def _get_decision_cells(result: PhotographResult, policy: Policy | None) -> tuple[str, ...]:
    return (
        format_timestamp(result.decided_at),
        result.person or (format_versioned_name(policy) if policy else "-"),
        result.status,
        result.method or "-",
        " ".join(dict.fromkeys([result.model_version, result.cup_model_version])).strip() or "-",
        _format_number(result.cdr),
        result.reason,
    )
