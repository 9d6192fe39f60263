"""Counts of results by status and by reason."""

from collections import Counter
from dataclasses import dataclass, field

from opticdisc.shared.results import PhotographResult

# Some reasons quote a size, so there could be as many as there are files.
_MAX_REASONS = 200


@dataclass(kw_only=True)
class Summary:
    statuses: Counter[str] = field(default_factory=Counter)
    reasons: Counter[tuple[str, str]] = field(default_factory=Counter)
    model_versions: dict[str, set[str]] = field(default_factory=dict)
    without_patient_count: int = 0
    # The number of patients for each action. Empty unless the tables were written.
    actions: Counter[str] = field(default_factory=Counter)

    def add_result(self, result: PhotographResult) -> None:
        self.statuses[result.status] += 1
        self.without_patient_count += bool(result.photograph_id and not result.patient_id)
        cause = (result.status, result.reason)
        if result.reason and (cause in self.reasons or len(self.reasons) < _MAX_REASONS):
            self.reasons[cause] += 1
        # Count only versions that `reprocess` can update: not the locator's, nor a grader's result.
        for version in (result.model_version, result.cup_model_version):
            if version and not result.person:
                self.model_versions.setdefault(version.rpartition("-")[0], set()).add(version)

    @property
    def mixed_versions(self) -> list[str]:
        mixed = (versions for versions in self.model_versions.values() if len(versions) > 1)
        return sorted(version for versions in mixed for version in versions)
