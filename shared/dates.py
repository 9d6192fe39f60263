"""Parsing of dates as people and spreadsheets write them. An ambiguous date is rejected."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta

from dateutil import parser

_TIME = re.compile(r"[T\s,_]+\d{1,2}:\d\d.*$")
_NUMERIC = re.compile(r"(\d{1,4})([-/._ ])\s?(\d{1,2})\2\s?(\d{1,4})\.?")
_ORDERS = frozenset({"dmy", "mdy", "ymd"})
_MIN_YEAR = 1900
_ADVICE = "write it as 2024-03-31"


class DateFormatError(ValueError):
    """The date's format is at fault, so the other dates of its column are affected too."""


def strip_time(text: str) -> str:
    return text[:8] if len(text) == 14 and text.isdigit() else _TIME.sub("", text)


class DateParser:
    """Parses the dates of one column, where 13/02/2024 shows that 01/02/2024 is in February."""

    def __init__(self, column: Iterable[str] = ()) -> None:
        self._orders_by_separator: dict[str, frozenset[str]] = {}
        self._cache: dict[str, date] = {}
        for text in set(column):
            match = _NUMERIC.fullmatch(strip_time(text))
            if match and len(match[1]) < 4 and (dates := _parse_each_order(match)):
                orders = self._orders_by_separator.get(match[2], _ORDERS)
                self._orders_by_separator[match[2]] = orders & dates.keys()

    def parse(self, text: str) -> date:
        """Raise ValueError unless `text` denotes exactly one date from 1900 to tomorrow."""
        text = strip_time(text)
        if text in self._cache:
            return self._cache[text]
        if re.fullmatch(r"[1-9]\d{4}([.,]\d+)?", text):
            raise DateFormatError(
                "the date looks like a spreadsheet's day number; format that column as dates, "
                "or give the workbook itself"
            )
        candidates = self._list_candidates(text)
        if len(candidates) > 1:
            raise DateFormatError(
                f"the date is ambiguous: day and month could change places; {_ADVICE}"
            )
        if not candidates or max(candidates) > _get_max_date():
            raise ValueError(f"the date is no past date that can be read; {_ADVICE}")
        return self._cache.setdefault(text, candidates.pop())

    def _list_candidates(self, text: str) -> set[date]:
        if re.fullmatch(r"\d{8}", text):
            return _parse_formats(text, "%Y%m%d") or _parse_formats(text, "%d%m%Y", "%m%d%Y")
        if not (match := _NUMERIC.fullmatch(text)):
            return _parse_with_month_name(text)
        dates = _parse_each_order(match)
        # If the column mixes orders, this is empty and every order stays possible.
        orders = self._orders_by_separator.get(match[2], _ORDERS) & dates.keys()
        if match[2] == "." and "dmy" in orders:
            # No locale writes the month first with full stops.
            return {dates["dmy"]}
        return {dates[order] for order in orders or dates}


def _parse_each_order(match: re.Match[str]) -> dict[str, date]:
    """Return the date for each valid field order. dateutil would silently pick one of them."""
    dates = {}
    for order in _ORDERS:
        fields = dict(zip(order, match.group(1, 3, 4), strict=True))
        date_format = "%Y %m %d" if len(fields["y"]) == 4 else "%y %m %d"
        if parsed := _parse_formats("{y} {m} {d}".format_map(fields), date_format):
            dates[order] = parsed.pop()
    return dates


def _parse_formats(text: str, *date_formats: str) -> set[date]:
    dates = set()
    for date_format in date_formats:
        with suppress(ValueError):
            dates.add(date.strptime(text, date_format))
    return set(filter(_has_valid_year, dates))


def _parse_with_month_name(text: str) -> set[date]:
    tokens = re.findall(r"[a-z]+|\d+", text.lower())
    # With any count of numbers but two, dateutil would guess their order or invent a field.
    if sum(map(str.isdigit, tokens)) == 2 and any(map(parser.parserinfo().month, tokens)):
        with suppress(ValueError, OverflowError):
            # Two defaults reveal a missing field, as in "March 2024 10am".
            defaults = (datetime.min, datetime.max)  # noqa: DTZ901
            dates = {parser.parse(" ".join(tokens), default=value).date() for value in defaults}
            return set(filter(_has_valid_year, dates)) if len(dates) == 1 else set()
    return set()


def _has_valid_year(value: date) -> bool:
    """Only the year excludes a field order. Otherwise a future date would swap day and month."""
    return _MIN_YEAR <= value.year <= _get_max_date().year


def get_today() -> date:
    return datetime.now().astimezone().date()


def _get_max_date() -> date:
    return get_today() + timedelta(days=1)
