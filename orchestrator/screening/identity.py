"""Whether two photographs under one patient id are of different people.

The relation is not transitive: a photograph without demographics matches every other. It depends
on the pair alone, so a third photograph cannot take a sign away.
"""

import re
import unicodedata
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import lru_cache

from opticdisc.shared.domain.demographics import Demographics
from opticdisc.shared.results import EyeMeasurement

IDENTITY_CONFLICT = (
    "the photographs under this id differ in name, birth date or sex, so they may be of two "
    "people and are not compared"
)
# Muller and Mueller have 0.92, Jon and John 0.86, Anna and Hanne 0.67.
_MIN_SPELLING_SIMILARITY = 0.75
_PLACEHOLDER_WORDS = frozenset({"anon", "anonymous", "anonymized", "anonymised", "unknown"})


def is_other_person(first: Demographics, second: Demographics) -> bool:
    if first == second or not _has_conflict(first, second):
        return False
    return not all(
        any(not _has_conflict(x, merged) for merged in x.merged) for x in (first, second)
    )


def filter_same_person(
    measurement: EyeMeasurement, others: Iterable[EyeMeasurement]
) -> list[EyeMeasurement]:
    """Return those of `others` that `measurement` may be compared with."""
    own = measurement.demographics
    return [x for x in others if x.demographics == own or not is_other_person(own, x.demographics)]


@lru_cache(maxsize=4096)
def split_name(name: str) -> frozenset[str]:
    """Return the words of a name, without letter case and accents."""
    decomposed = unicodedata.normalize("NFKD", name.casefold())
    text = "".join(x for x in decomposed if not unicodedata.combining(x))
    return frozenset(re.findall(r"[^\W_]+", text)) - _PLACEHOLDER_WORDS


@lru_cache(maxsize=4096)
def _has_conflict(first: Demographics, second: Demographics) -> bool:
    if first.birth_date and second.birth_date and first.birth_date != second.birth_date:
        return True
    words, other_words = split_name(first.name), split_name(second.name)
    has_same_birth_date = bool(first.birth_date and second.birth_date)
    if first.sex and second.sex and first.sex != second.sex:
        return not (has_same_birth_date and words and words == other_words)
    # Names in different scripts may be transliterations of each other.
    if not _list_scripts(words) & _list_scripts(other_words):
        return False
    given, other_given = _split_given_name(first.name), _split_given_name(second.name)
    if given and other_given:
        # A surname can change. Twins differ only in their given names.
        return not (_has_common_word(given, other_words) or _has_common_word(other_given, words))
    return not (has_same_birth_date or _has_common_word(words, other_words))


def _split_given_name(name: str) -> frozenset[str]:
    """A DICOM name is Family^Given^Middle^Prefix^Suffix, once for each script, joined by "="."""
    return split_name(" ".join(x for group in name.split("=") for x in group.split("^")[1:3]))


def _list_scripts(words: frozenset[str]) -> set[str]:
    return {unicodedata.name(x[0], "?").split()[0] for x in words if x[0].isalpha()}


def _has_common_word(words: frozenset[str], other_words: frozenset[str]) -> bool:
    """An initial or an abbreviation matches the full word."""
    return any(
        x.startswith(y)
        or y.startswith(x)
        or SequenceMatcher(None, min(x, y), max(x, y)).ratio() >= _MIN_SPELLING_SIMILARITY
        for x in words
        for y in other_words
    )
