"""The photographs that a policy was tuned on, recorded as content hashes and never by name."""

import hashlib
from collections.abc import Sequence

from opticdisc.evaluation.datasets import Label
from opticdisc.shared.decision.policy import Policy

# These keep a policy's file under its size limit. Beyond `_MAX_HASHES`, a sample is kept.
_HASH_DIGITS, _MAX_HASHES = 10, 4000


def _hash_image(label: Label) -> str:
    return hashlib.sha256(label.image.read_bytes()).hexdigest()[:_HASH_DIGITS]


def record_tuning_set(policy: Policy, labels: Sequence[Label]) -> Policy:
    """Return `policy` with the hashes of the annotated `labels` added to `learned_from`."""
    annotated = (label for label in labels if label.mask or label.cdr is not None)
    hashes = sorted({*policy.learned_from.split(), *map(_hash_image, annotated)})
    return policy.model_copy(update={"learned_from": " ".join(hashes[:_MAX_HASHES])})


def match_tuning_set(policy: Policy, labels: Sequence[Label]) -> list[bool]:
    hashes = set(policy.learned_from.split())
    return [bool(hashes) and _hash_image(label) in hashes for label in labels]
