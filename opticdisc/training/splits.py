"""Splits of the labelled sets: a validation split, or leave-one-grader-group-out folds."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from opticdisc.evaluation.datasets import Label
from opticdisc.shared.errors import OpticDiscError

# One photograph in this many is withheld from every model, to fit the policies on.
_VALIDATION_STRIDE = 5


def split_validation(labels: Sequence[Label]) -> tuple[list[Label], list[Label]]:
    """Return the training split and the validation split, a fixed fifth of each set."""
    validation = set()
    for name in {label.set_name for label in labels}:
        members = [label for label in labels if label.set_name == name]
        members.sort(key=lambda label: hashlib.sha256(label.id.encode()).digest())
        validation.update(members[_VALIDATION_STRIDE - 1 :: _VALIDATION_STRIDE])
    return (
        [label for label in labels if label not in validation],
        [label for label in labels if label in validation],
    )


def split_by_grader_group(
    labels: Sequence[Label], grader_groups: Mapping[str, str]
) -> list[set[str]]:
    """Return the set names that each fold holds out.

    Each group that annotates cups has one fold; disc-only groups are distributed round-robin.
    """
    set_names = defaultdict(set)
    groups_with_cups = set()
    for label in (label for label in labels if label.mask):
        group = grader_groups.get(label.set_name, label.set_name)
        set_names[group].add(label.set_name)
        if label.has_cup_annotation:
            groups_with_cups.add(group)
    if len(groups_with_cups) < 2:
        raise OpticDiscError("--fold-steps needs the cups of at least two groups of graders.")
    folds = [set_names[group] for group in sorted(groups_with_cups)]
    for index, group in enumerate(sorted(set_names.keys() - groups_with_cups)):
        folds[index % len(folds)] |= set_names[group]
    return folds
