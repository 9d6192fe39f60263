"""Properties of the cascade, on seeded features with missing values."""

from dataclasses import fields
from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from opticdisc.shared.decision.cascade import run_cascade
from opticdisc.shared.decision.feature_matrix import FeatureMatrix, concatenate_features
from opticdisc.shared.decision.policy import Policy, load_policy, parse_policy
from opticdisc.shared.decision.uncertainty_model import FEATURES
from opticdisc.shared.domain.method_names import METHODS
from tests.shared.decision.test_policy_files import policy_texts

PHOTOGRAPH_COUNT = 40
policies = policy_texts().map(parse_policy)


def generate_features(seed, methods=METHODS):
    random = np.random.default_rng(seed)
    has_disc = {method: random.random(PHOTOGRAPH_COUNT) > 0.25 for method in methods}
    has_cup = random.random(PHOTOGRAPH_COUNT) > 0.1

    def draw_values(where=True, minimum=0.0):
        # Two digits, so that confidences often equal their thresholds.
        return np.where(where, random.uniform(minimum, 1, PHOTOGRAPH_COUNT).round(2), np.nan)

    columns = {
        "cup_supplied": draw_values() > 0.7,
        "sharpness": draw_values(),
        "locator_doubt": draw_values(),
    }
    for method in methods:
        columns[f"confidence.{method}"] = draw_values(has_disc[method])
        columns[f"cdr.{method}"] = draw_values(has_disc[method] & has_cup)
    for first, second in combinations(sorted(methods), 2):
        columns[f"overlap.{first}.{second}"] = draw_values(
            has_disc[first] & has_disc[second], minimum=0.6
        )
    values = np.column_stack(list(columns.values())).astype(np.float32)
    return FeatureMatrix(feature_names=tuple(columns), values=values)


seeds = st.integers(0, 10_000)
method_lists = st.lists(st.sampled_from(METHODS), min_size=1, unique=True)
feature_matrices = st.builds(generate_features, seeds) | st.builds(
    generate_features, seeds, method_lists
)


def to_rows(batch):
    """Return each row's repr, in which NaN equals itself and floats compare exactly."""
    names = (field.name for field in fields(batch) if not field.name.endswith("_id"))
    columns = (getattr(batch, name).tolist() for name in names)
    return [repr(row) for row in zip(*columns, strict=True)]


@given(policies, feature_matrices)
def test_the_first_method_to_reach_its_threshold_wins_else_the_fallback(policy, features):
    batch = run_cascade(policy, features)

    for index in range(PHOTOGRAPH_COUNT):
        score = {method: round(features.get_confidence(method)[index], 2) for method in METHODS}
        confident_methods = [
            method for method in policy.order if score[method] >= policy.get_threshold(method)
        ]
        fallback_methods = [
            method for method in (policy.fallback, *policy.order) if score[method] >= 0
        ]
        assert batch.method[index] == [*confident_methods, *fallback_methods, ""][0]
        assert batch.is_confident[index] == bool(confident_methods)


@given(policies, feature_matrices)
def test_a_single_row_is_decided_exactly_as_in_a_batch(policy, features):
    single_rows = [
        to_rows(run_cascade(policy, features.select_rows([index])))[0] for index in range(10)
    ]

    assert single_rows == to_rows(run_cascade(policy, features))[:10]


@given(policies, seeds)
def test_the_column_order_changes_no_decision(policy, seed):
    features = generate_features(seed, METHODS[::-1])

    batch, sorted_batch = (
        run_cascade(policy, features),
        run_cascade(policy, concatenate_features([features])),
    )

    assert batch.method.tolist() == sorted_batch.method.tolist()
    np.testing.assert_allclose(batch.doubt, sorted_batch.doubt)


@given(policies, feature_matrices, st.data())
def test_a_stricter_threshold_only_takes_photographs_from_that_method(policy, features, data):
    method = data.draw(st.sampled_from(policy.order))
    stricter = policy.replace_thresholds(
        {method: data.draw(st.floats(policy.get_threshold(method), 1))}
    )

    before, after = run_cascade(policy, features), run_cascade(stricter, features)

    assert set(before.method[before.method != after.method]) <= {method}


@given(policies, feature_matrices)
def test_a_measured_photograph_has_a_cdr_in_its_interval_and_passes_every_limit(policy, features):
    batch, review = run_cascade(policy, features), policy.review
    measured = batch.status == "measured"
    has_network_cup = measured & ~features.has_supplied_cup
    low, cdr, high = batch.cdr_low[measured], batch.cdr[measured], batch.cdr_high[measured]

    assert ((low >= 0) & (low <= cdr) & (cdr <= high) & (high <= 1)).all()
    assert (batch.disc_risk[measured] <= review.max_disc_risk).all()
    assert (batch.cup_risk[has_network_cup] <= review.max_cup_risk).all()
    assert (
        np.clip(batch.cdr[has_network_cup], *review.cdr_range) == batch.cdr[has_network_cup]
    ).all()
    assert ((batch.reason == "") == measured).all()


@given(policies, feature_matrices)
def test_a_photograph_without_a_contour_has_nan_values(policy, features):
    batch = run_cascade(policy, features)
    has_no_disc = batch.method == ""

    assert ((batch.status == "ungradable") == has_no_disc).all()
    for values in (batch.confidence, batch.cdr, batch.cdr_low, batch.cdr_high):
        assert np.isnan(values[has_no_disc]).all()


@given(st.permutations(FEATURES), seeds)
def test_the_stored_copy_of_a_policy_gives_bit_identical_decisions(feature_names, seed):
    table = load_policy().model_dump()
    table["trust"]["disc"]["weights"] = {name: 1 / (3 + len(name)) for name in feature_names}
    policy, features = Policy.model_validate(table | {"name": "mine"}), generate_features(seed)

    stored = parse_policy(policy.to_toml())

    assert to_rows(run_cascade(stored, features)) == to_rows(run_cascade(policy, features))
