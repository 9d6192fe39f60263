"""Formatting the service's status as text."""

from opticdisc.orchestrator.service.status import RECENT_PHOTOGRAPH_COUNT, QueueStatus, Status

_QUEUE_ROW_FORMAT = "{:<7} {:>8} {:>14} {:>10} {:>12}"


def _format_duration(duration_s: float) -> str:
    for unit, unit_s in (("d", 86_400), ("h", 3600), ("min", 60)):
        if duration_s >= 2 * unit_s:
            return f"{duration_s / unit_s:.0f} {unit}"
    return f"{duration_s:.0f} s"


def _format_queue_row(name: str, queue: QueueStatus) -> str:
    wait = _format_duration(queue.oldest_wait_s) if queue.depth else "-"
    return _QUEUE_ROW_FORMAT.format(name, f"{queue.depth:,}", wait, queue.workers, queue.processes)


def format_status(status: Status) -> str:
    lines = [
        "Photographs: " + ", ".join(f"{count:,} {name}" for name, count in status.counts.items()),
        "",
        _QUEUE_ROW_FORMAT.format("queue", "depth", "oldest wait", "workers", "processes"),
        *(_format_queue_row(name, queue) for name, queue in status.queues.items()),
    ]
    if any(status.method_shares.values()):
        method_fractions = ", ".join(
            f"{name} {fraction:.0%}" for name, fraction in status.method_shares.items()
        )
        lines += [
            "",
            f"Of the newest photographs (up to {RECENT_PHOTOGRAPH_COUNT:,}): "
            f"won by {method_fractions}; {status.review_share:.0%} in review.",
        ]
    failures = dict(status.failures)
    for method, causes in status.method_failures.items():
        failures |= {f"{method} alone: {cause}": count for cause, count in causes.items()}
    if failures:
        lines += ["", "Failures (`opticdisc export` names the files):"]
        lines += [f"{count:>8,}  {cause}" for cause, count in failures.items()]
    if status.retryable:
        lines.append(f"`opticdisc retry` may put {status.retryable:,} of them right.")
    lines += ["", "`opticdisc link` prints a link to the review page."]
    for name, pending in status.undelivered.items():
        cause = f" ({pending.failure})" if pending.failure else ""
        lines.append(f"Results that wait for {name}: {pending.results:,}{cause}.")
    lines += [f"Problem: {problem}" for problem in status.problems]
    if not status.problems:
        lines.append(
            "Healthy."
            if status.orchestrator_up
            else "Healthy. Also start `opticdisc orchestrate`, which makes up for crashes."
        )
    return "\n".join(lines)
