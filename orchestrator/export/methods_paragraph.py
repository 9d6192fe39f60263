"""The paragraph of report.html that a paper's methods section can quote."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from opticdisc.shared.domain.statuses import MEASURED, REVIEW
from opticdisc.shared.store.result_reader import FileResult

# Some reasons quote a size, so there could be as many as there are files.
_MAX_CAUSES = 30
_REFERENCES = (
    "[1] Cheng J, Liu J, Yin F, et al. Self-Assessment for Optic Disc Segmentation. "
    "[2] Yin F, Liu J, Ong SH, et al. Model-based Optic Nerve Head Segmentation on Retinal Fundus "
    "Images. IEEE EMBC 2011. doi:10.1109/IEMBS.2011.6090724."
)


class MethodsParagraph:
    """Counts each file once: as a duplicate, under one cause of exclusion, or as a result."""

    def __init__(self) -> None:
        self._exclusions: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._versions: defaultdict[str, set[str]] = defaultdict(set)
        self._policies: Counter[str] = Counter()

    def add_file(self, file: FileResult) -> None:
        result = file.result
        if file.duplicate_of:
            self._exclusions["duplicate of another file"] += 1
            return
        if result.cdr is None or result.status not in (MEASURED, REVIEW):
            # The part after the semicolon is advice.
            cause = result.reason.partition(";")[0] or result.status
            if result.person:
                cause = "no CDR after a grader's decision"
            is_listed = cause in self._exclusions or len(self._exclusions) < _MAX_CAUSES
            self._exclusions[cause if is_listed else "other causes"] += 1
            return
        self._counts["graded" if result.person else result.status] += 1
        self._counts["supplied"] += result.cup_source == "supplied"
        self._versions["software"].add(result.software_version or "of an unrecorded version")
        self._versions["models"] |= {result.model_version, result.cup_model_version} - {"", None}
        if not result.person:
            self._policies[result.policy] += 1

    def format_text(self) -> str:
        counts, excluded_count = self._counts, self._exclusions.total()
        included_count = counts[MEASURED] + counts[REVIEW] + counts["graded"]
        sentences = [
            f"Of {included_count + excluded_count:,} input files, {included_count:,} gave a "
            f"vertical cup-to-disc ratio (CDR) and {excluded_count:,} were excluded"
            + (f" ({_format_counts(self._exclusions, '; ')})." if excluded_count else ".")
        ]
        if not included_count:
            return sentences[0]
        models = _join_sorted(self._versions["models"])
        sentences += [
            f"The photographs were analysed with opticdisc "
            f"{_join_sorted(self._versions['software'])}{models and f' (models {models})'}, which "
            "outlines the optic disc by an active shape model [2], an elliptical Hough transform, "
            "superpixel classification and a neural network, and chooses one outline by the "
            "methods' self-assessed confidence [1].",
            f"The cup came from a supplied mask in {counts['supplied']:,} photographs, and "
            "otherwise from the network or a grader."
            if counts["supplied"]
            else "The cup was outlined by the network, unless a grader redrew it.",
            f"Of the results, {counts[MEASURED]:,} were accepted automatically, "
            f"{counts['graded']:,} were confirmed or corrected by a grader, and "
            f"{counts[REVIEW]:,} were marked for review and have not been reviewed.",
        ]
        if self._policies:
            sentences.append(
                f"Automatic decisions, by policy: {_format_counts(self._policies, ', ')}."
            )
        return " ".join([*sentences, _REFERENCES])


def _format_counts(counts: Counter[str], separator: str) -> str:
    return separator.join(f"{name}, n = {count:,}" for name, count in counts.most_common())


def _join_sorted(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
