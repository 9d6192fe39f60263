"""Each grader's counts, and their agreement with the program and with each other."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opticdisc.orchestrator.statistics.rates import Rate
from opticdisc.shared.results import GradingAction
from opticdisc.shared.store.statistics import GradingRow

# Two CDRs agree if they differ by no more than this.
AGREEMENT_TOLERANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class GraderStatistics:
    photographs: int
    # Of the photographs that were graded outside the Sample.
    accepted_rate: Rate
    changed_rate: Rate
    ungradable_rate: Rate
    sample_photographs: int
    program_agreement_rate: Rate
    peer_agreement_rate: Rate


def summarise_graders(gradings: Iterable[GradingRow]) -> dict[str, GraderStatistics]:
    """`gradings` are oldest first. A grader's last decision on a photograph counts."""
    latest: dict[str, dict[int, GradingRow]] = defaultdict(dict)
    sampled: dict[str, dict[int, GradingRow]] = defaultdict(dict)
    for row in gradings:
        if row.grading_action != GradingAction.POINTED:
            latest[row.person][row.photograph_id] = row
        if row.grading_action == GradingAction.OUTLINED:
            sampled[row.person][row.photograph_id] = row

    def summarise_grader(person: str) -> GraderStatistics:
        all_actions = (row.grading_action for row in latest[person].values())
        actions = [x for x in all_actions if x and x != GradingAction.OUTLINED]
        sample = sampled.get(person, {})
        peer_pairs = [
            (sample[id_].cdr, peer_sample[id_].cdr)
            for peer, peer_sample in sampled.items()
            if peer != person
            for id_ in sample.keys() & peer_sample.keys()
        ]
        return GraderStatistics(
            photographs=len(latest[person]),
            accepted_rate=Rate(actions.count(GradingAction.ACCEPTED), len(actions)),
            changed_rate=Rate(actions.count(GradingAction.CHANGED), len(actions)),
            ungradable_rate=Rate(actions.count(GradingAction.REJECTED), len(actions)),
            sample_photographs=len(sample),
            program_agreement_rate=_compute_agreement(
                [(row.cdr, row.program_cdr) for row in sample.values()]
            ),
            peer_agreement_rate=_compute_agreement(peer_pairs),
        )

    return {person: summarise_grader(person) for person in sorted(latest)}


def _compute_agreement(pairs: Sequence[tuple[float | None, float | None]]) -> Rate:
    differences = [round(abs(x - y), 4) for x, y in pairs if x is not None and y is not None]
    return Rate(sum(x <= AGREEMENT_TOLERANCE for x in differences), len(differences))
