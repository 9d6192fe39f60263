"""Parsing valid, reformatted and invalid policies."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opticdisc.shared.decision.policy import (
    BANDS,
    MAX_POLICY_BYTES,
    SHIPPED_POLICIES,
    PolicyError,
    load_policy,
    parse_policy,
)
from opticdisc.shared.domain.method_names import METHODS

fractions = st.integers(0, 100).map(lambda percent: percent / 100)


@st.composite
def policy_texts(draw):
    order = draw(st.lists(st.sampled_from(METHODS), min_size=1, unique=True))
    tables = {
        "thresholds": {method: draw(fractions | st.sampled_from(BANDS)) for method in order},
        "review": {
            "max_disc_risk": draw(fractions),
            "max_cup_risk": draw(fractions),
            "cdr_range": sorted([draw(fractions), draw(fractions)]),
        },
        "bands": {method: sorted(draw(fractions) for _ in range(4)) for method in METHODS},
    }
    lines = [f"order = {json.dumps(order)}", f'fallback = "{draw(st.sampled_from(METHODS))}"']
    for name, table in tables.items():
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    return "\n".join(lines)


@given(policy_texts())
def test_a_policy_round_trips_through_toml(text):
    policy = parse_policy(text)

    reparsed = parse_policy(policy.to_toml())

    assert (reparsed, reparsed.version) == (policy, policy.version)


@pytest.mark.parametrize("name", SHIPPED_POLICIES)
def test_a_shipped_policy_round_trips_through_toml(name):
    assert parse_policy(load_policy(name).to_toml(), name).to_toml() == load_policy(name).to_toml()


@given(policy_texts(), st.randoms())
def test_case_spacing_comments_and_the_order_of_keys_change_nothing(text, random):
    reformatted_lines = []
    for section in text.replace("\n[", "\n\n[").split("\n\n"):
        first, *rest = section.split("\n")
        random.shuffle(rest)
        reformatted_lines += [f"\t{line.upper()}  # é" for line in (first, *rest)]

    assert parse_policy("\r\n\r\n".join(reformatted_lines)).version == parse_policy(text).version


@given(policy_texts(), st.data())
def test_a_corrupt_file_is_parsed_or_rejected_and_never_crashes(text, data):
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.integers(0, 20))
    invalid_tokens = st.sampled_from(
        ["nan", "inf", "true", "{}", "[]", "[[bands]]", "1e999", "2024-01-01"]
    )

    with suppress(PolicyError):
        policy = parse_policy(
            text[:start] + data.draw(st.text(max_size=4) | invalid_tokens) + text[end:]
        )
        assert all(0 <= policy.get_threshold(method) <= 1 for method in policy.order)


@given(policy_texts(), fractions)
def test_a_change_of_threshold_changes_the_version_and_can_be_undone(text, value):
    policy = parse_policy(text)
    method = policy.order[0]

    changed = policy.replace_thresholds({method: value})

    assert changed.get_threshold(method) == value
    assert (changed.version == policy.version) == (policy.thresholds[method] == value)
    assert changed.replace_thresholds({method: policy.thresholds[method]}).version == policy.version


def test_a_band_threshold_is_the_lower_bound_of_the_band():
    policy = parse_policy(
        'order = ["asm"]\nthresholds.asm = "High"\nbands.asm = [0.1, 0.2, 0.3, 0.4]'
    )

    assert policy.get_threshold("asm") == 0.3
    assert [policy.get_band("asm", value) for value in (0.0, 0.29, 0.3)] == [
        "very low",
        "medium",
        "high",
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('order = ["asm", "hough"]', "order.1: unknown method 'hough'"),
        ('order = ["asm", "asm"]', "order: a method is named twice"),
        ("order = []", "order"),
        ('fallback = "best"', "fallback: unknown method"),
        ("[thresholds]\nasm = 90", "thresholds.asm: 90"),
        ("[thresholds]\nasm = nan", "thresholds.asm"),
        ("[thresholds]\nasm = true", "thresholds.asm"),
        ('[thresholds]\nasm = "hihg"', "thresholds.asm: 'hihg'"),
        ("[thresholds]\nams = 0.5", "unknown method 'ams'"),
        ("[tresholds]\nasm = 0.5", "did you mean 'thresholds'"),
        ("[review]\nmax_disk_risk = 0.5", "review: unknown key 'max_disk_risk'"),
        ("[review]\ncdr_range = [0.9, 0.2]", "review.cdr_range"),
        ("[thresholds]\nasm = 0.5\nASM = 0.6", "given twice"),
        ("[thresholds]\nasm = 0,9", "line 2"),
        ("order = " + "[" * 5000, "not valid TOML"),
        ("# nothing", "empty"),
    ],
    ids=lambda text: text[:30],
)
def test_an_invalid_policy_is_rejected_with_the_location_of_the_error(text, expected_message):
    with pytest.raises(PolicyError, match=expected_message):
        parse_policy(text)


def test_a_bom_and_crlf_line_endings_do_not_change_the_policy(tmp_path):
    text = load_policy("paper").to_toml()
    (tmp_path / "mine.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")

    assert load_policy(tmp_path / "mine.toml").version == load_policy("paper").version


def test_a_file_over_the_size_limit_is_rejected(tmp_path):
    (tmp_path / "big.toml").write_text('fallback = "sc"' + "\n" * MAX_POLICY_BYTES)

    with pytest.raises(PolicyError, match="bytes"):
        load_policy(tmp_path / "big.toml")
