"""The apostrophe that keeps a spreadsheet from evaluating a cell's text as a formula."""

from typing import Any


def escape_formula(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def unescape_formula(text: str) -> str:
    return text[1:] if escape_formula(text[1:]) == text else text
