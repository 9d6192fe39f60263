from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opticdisc.shared.dates import DateParser

MARCH_4 = date(2024, 3, 4)


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-04", "2024/3/4", "20240304", "2024-03-04T09:30:00Z", "2024-03-04 00:00:00",
        "04.03.2024", "4.3.24", "4 March 2024", "04-Mar-24", "Mar 4, 2024",
        "Monday, March 4th, 2024",
    ],
)  # fmt: skip
def test_an_unambiguous_date_is_parsed_in_any_format(text):
    assert DateParser([text]).parse(text) == MARCH_4


@pytest.mark.parametrize(
    ("text", "other_text"),
    [("04/03/2024", "25/03/2024"), ("3/4/2024", "3/25/2024"), ("3/4/24", "3/25/24")],
)
def test_another_row_can_determine_the_order_of_day_and_month(text, other_text):
    assert DateParser([text, other_text]).parse(text) == MARCH_4


@pytest.mark.parametrize("other_texts", [[], ["2024-03-25"], ["25/03/2024", "03/25/2024"]])
def test_an_ambiguous_date_is_rejected(other_texts):
    with pytest.raises(ValueError, match="ambiguous"):
        DateParser(["04/03/2024", *other_texts]).parse("04/03/2024")


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["05/11/2026", "01/03/2027"], "ambiguous"),
        (["01/03/2027"], "ambiguous"),
        (["01032027"], "ambiguous"),
        (["01.03.2027"], "no past date"),
        (["01/03/2027", "25/11/2026"], "no past date"),
        (["26/11/05", "27/03/01"], "ambiguous"),
    ],
)
def test_a_future_date_does_not_swap_day_and_month(monkeypatch, column, message):
    monkeypatch.setattr("opticdisc.shared.dates._get_max_date", lambda: date(2027, 1, 9))

    with pytest.raises(ValueError, match=message):
        DateParser(column).parse(column[0])


@given(
    dates=st.lists(st.dates(date(1990, 1, 1), date(2025, 12, 31)), min_size=1, max_size=4),
    date_format=st.sampled_from(
        ["%d/%m/%Y", "%m/%d/%Y", "%d-%m-%y", "%m/%d/%y", "%d.%m.%Y", "%Y%m%d"]
    ),
)
def test_a_date_is_parsed_correctly_or_rejected(dates, date_format):
    texts = [value.strftime(date_format) for value in dates]
    parser = DateParser(texts)

    def parse_or_none(text):
        try:
            return parser.parse(text)
        except ValueError:
            return None

    assert all(
        parse_or_none(text) in (expected, None) for text, expected in zip(texts, dates, strict=True)
    )


@pytest.mark.parametrize(
    "text",
    [
        "March 2024", "4 March", "March 2024 10am", "Monday 04/03/2024", "040324", "04/2024",
        "04/03-2024", "30 February 2024", "4 March 2999", "4 March 1899", "4 March 99999999999",
    ],
)  # fmt: skip
def test_an_incomplete_or_invalid_date_is_rejected(text):
    with pytest.raises(ValueError, match="no past date"):
        DateParser().parse(text)


@given(
    expected=st.dates(date(1990, 1, 1), date(2025, 12, 31)),
    date_format=st.sampled_from(["%d %B %Y", "%d-%b-%y", "%A, %B %d, %Y", "%Y %b %d", "%d%b%Y"]),
)
def test_a_date_with_a_month_name_is_parsed(expected, date_format):
    assert DateParser().parse(expected.strftime(date_format)) == expected
