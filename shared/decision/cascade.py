"""The cascade of Cheng et al. (section III) and the review rule, over many photographs at once."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opticdisc.shared.decision import uncertainty_model
from opticdisc.shared.decision.feature_matrix import FeatureMatrix
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.decision.uncertainty_model import Floats
from opticdisc.shared.domain.method_names import CUP_METHOD
from opticdisc.shared.domain.records import ImageWarning

_WARNING_REASONS = {
    ImageWarning.BOTH_EYES: "the header says that the picture shows both eyes",
    ImageWarning.MULTIPLE_IMAGES: (
        "the file holds several pictures, and only the first was measured"
    ),
    ImageWarning.TWO_LASERS: "the colours are those of a two-laser scanner, which moves the CDR",
    ImageWarning.WIDE_FIELD: "it is a wide-field or scanning-laser picture, which moves the CDR",
    ImageWarning.FALSE_COLOURS: (
        "the colours are not those of a retina; export the original photograph"
    ),
    ImageWarning.ROTATED: "the picture seems to lie on its side; turn it upright",
    ImageWarning.ENHANCED: (
        "the contrast seems to have been enhanced; export the original photograph"
    ),
    ImageWarning.FEW_COLOURS: "the picture has too few colours; export it in full colour",
}
# By the score that is too low. Darkness and blur also reduce contrast, so clarity is last.
_QUALITY_REASONS = {
    "light": "the disc is too dark; take it again with more flash or a wider pupil",
    "highlights": "the disc is too bright; take it again with less flash",
    "focus": "the disc is blurred; focus on it and take it again",
    "clarity": "the disc is hazy; clean the lens, let the patient blink, and take it again",
}
# Below this clarity no vessel is visible, so an uncertain disc is probably a false detection.
_MIN_VESSEL_CLARITY = 0.1
_create_empty_array: Any = partial(np.empty, 0)


@dataclass(frozen=True, kw_only=True)
class DecisionBatch:
    """Many results, with one entry per photograph in each array. A missing number is NaN."""

    # Arrays of str. `method` is empty where the status is `ungradable`.
    method: NDArray[np.object_]
    status: NDArray[np.object_]
    reason: NDArray[np.object_]
    cdr: Floats
    cdr_low: Floats
    cdr_high: Floats
    # The probability of a gross error in the disc or the CDR. Unlike the two risks below, which
    # the review rule uses, it includes an allowance for unknown graders' calibration.
    doubt: Floats

    # Set only by `run_cascade`.
    confidence: Floats = field(default_factory=_create_empty_array)
    # False where no method reached its threshold, so the fallback was used.
    is_confident: NDArray[np.bool_] = field(default_factory=_create_empty_array)
    # The probabilities of a gross error in the disc and in the CDR.
    disc_risk: Floats = field(default_factory=_create_empty_array)
    cup_risk: Floats = field(default_factory=_create_empty_array)

    # Set only in a batch that is read from the store.
    photograph_id: NDArray[np.int64] = field(default_factory=_create_empty_array)
    decision_id: NDArray[np.int64] = field(default_factory=_create_empty_array)
    policy_id: NDArray[np.int64] = field(default_factory=_create_empty_array)
    evidence_id: NDArray[np.int64] = field(default_factory=_create_empty_array)

    def __len__(self) -> int:
        return len(self.status)

    @property
    def interval_width(self) -> Floats:
        return self.cdr_high - self.cdr_low

    def differs_from(self, other: DecisionBatch) -> NDArray[np.bool_]:
        differs = (self.status != other.status) | (self.method != other.method)
        differs |= self.reason != other.reason
        for name in ("cdr", "doubt", "interval_width"):
            left, right = getattr(self, name), getattr(other, name)
            differs |= (left != right) & ~(np.isnan(left) & np.isnan(right))
        return differs


def reaches_threshold(policy: Policy, method: str, confidence: Floats | float) -> NDArray[np.bool_]:
    """Return whether `confidence` reaches the threshold of `method`, which is in `policy.order`."""
    # Confidences are stored as float32, so a threshold equal to one must be rounded alike.
    return np.asarray(confidence, np.float32) >= np.float32(policy.get_threshold(method))


def choose_methods(
    policy: Policy, features: FeatureMatrix
) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return each selected index into `features.methods` (or -1), and whether it was confident.

    Where the fallback has no disc, the first method in `policy.order` that has one is selected.
    """
    methods, fallbacks = features.methods, (policy.fallback, *policy.order)
    is_eligible = np.array(
        [reaches_threshold(policy, name, features.get_confidence(name)) for name in policy.order]
        + [~np.isnan(features.get_confidence(name)) for name in fallbacks]
    )
    candidates = (*policy.order, *fallbacks)
    indices = np.array([methods.index(name) if name in methods else -1 for name in candidates])
    method_indices = np.where(is_eligible.any(axis=0), indices[is_eligible.argmax(axis=0)], -1)
    return method_indices, np.asarray(is_eligible[: len(policy.order)].any(axis=0))


def run_cascade(policy: Policy, features: FeatureMatrix) -> DecisionBatch:
    methods = features.methods
    method_indices, is_confident = choose_methods(policy, features)
    has_disc = method_indices >= 0

    def mask_ungradable(values: Floats) -> Floats:
        return np.where(has_disc, values, np.nan)

    cdrs = [
        policy.habit.calibrate_cdr(name, features.get_cdr(name), features.has_supplied_cup)
        for name in methods
    ]
    cdr = mask_ungradable(uncertainty_model.select_by_method(cdrs, method_indices))
    confidences = [features.get_confidence(name) for name in methods]
    uncertainty_features = uncertainty_model.compute_uncertainty_features(features, method_indices)
    disc_error = uncertainty_model.predict_error(policy.trust.disc, uncertainty_features)
    cdr_error = uncertainty_model.predict_error(policy.trust.cup, uncertainty_features)
    half_width = uncertainty_model.compute_half_width(
        policy.trust, features, cdr, disc_error, cdr_error
    )
    has_network_cup = ~features.has_supplied_cup
    disc_risk = uncertainty_model.compute_risk(policy.trust.disc, disc_error)
    cup_risk = np.where(
        has_network_cup, uncertainty_model.compute_risk(policy.trust.cup, cdr_error), np.nan
    )
    adjusted_cup_risk = has_network_cup * uncertainty_model.compute_adjusted_cup_risk(
        policy.trust, cdr_error
    )

    min_cdr, max_cdr = policy.review.cdr_range
    is_poor = {
        name: features.get_column(f"{CUP_METHOD}.{name}") < policy.review.min_quality
        for name in _QUALITY_REASONS
    }
    has_seed_point = features.get_column("pointed") == 1
    is_hard_to_locate = features.get_column("hard_to_find") == 1
    # `highlights` is excluded, since bare sclera around a real disc also lowers it.
    is_unclear = is_poor["light"] | is_poor["focus"] | is_poor["clarity"]
    is_disc_uncertain = disc_risk > policy.review.max_disc_risk
    has_no_vessels = features.get_column(f"{CUP_METHOD}.clarity") < _MIN_VESSEL_CLARITY
    is_false_detection = (is_hard_to_locate & is_unclear) | (is_disc_uncertain & has_no_vessels)
    is_disc_absent = is_false_detection & ~has_seed_point
    # (condition, status, reason); the first matching rule wins.
    rules = [
        (~has_disc, "ungradable", "no method of the policy could outline the disc"),
        (is_disc_absent, "ungradable", "no optic disc can be made out; take it again"),
        (features.get_column("cup_refused") == 1, "review", "the supplied cup was refused"),
        (has_seed_point, "review", "a grader pointed at the disc; its outline awaits approval"),
        *(
            (features.get_column(name) == 1, "review", text)
            for name, text in _WARNING_REASONS.items()
        ),
        *((is_poor[name], "review", text) for name, text in _QUALITY_REASONS.items()),
        (is_hard_to_locate, "review", "the disc was hard to find, so this may be something else"),
        (
            is_disc_uncertain,
            "review",
            "the disc's outline is in doubt: the methods disagree or are unsure",
        ),
        (np.isnan(cdr), "review", "no cup could be outlined"),
        (has_network_cup & (cdr < min_cdr), "review", "the CDR is below the policy's range"),
        (has_network_cup & (cdr > max_cdr), "review", "the CDR is above the policy's range"),
        (cup_risk > policy.review.max_cup_risk, "review", "the cup's outline is in doubt"),
        (has_disc, "measured", ""),
    ]
    rule_indices = np.argmax([applies for applies, _, _ in rules], axis=0)
    status, reason = np.array([rule[1:] for rule in rules], dtype=object)[rule_indices].T
    has_disc = has_disc & ~is_disc_absent
    cdr = mask_ungradable(cdr)
    return DecisionBatch(
        method=np.array([*methods, ""], dtype=object)[np.where(has_disc, method_indices, -1)],
        status=status,
        reason=reason,
        is_confident=is_confident,
        confidence=mask_ungradable(uncertainty_model.select_by_method(confidences, method_indices)),
        cdr=cdr,
        cdr_low=np.maximum(cdr - half_width, 0),
        cdr_high=np.minimum(cdr + half_width, 1),
        disc_risk=mask_ungradable(disc_risk),
        cup_risk=mask_ungradable(cup_risk),
        doubt=mask_ungradable(1 - (1 - disc_risk) * (1 - adjusted_cup_risk)),
    )
