"""The logs of the service: one JSON object a line, on standard error.

No patient may be named in them. The text of an error can quote a row, a path or a DICOM header,
so an error is logged as its class and the lines that raised it.
"""

import json
import logging
import re
import traceback
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

_OWN_PACKAGE = "opticdisc"
# These log only ids or redact their messages. Other libraries may quote files and headers.
_TRUSTED_PACKAGES = (_OWN_PACKAGE, "celery", "kombu", "multiprocessing", "flower", "uvicorn")
_WARNING_PATTERN = re.compile(r"(?P<location>\w+\.py:\d+): (?P<category>\w+): ")
_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "data", "color_message"}


def get_error_name(error: BaseException) -> str:
    """Return the error's class, with its SQLSTATE, SQLite error name or errno."""
    cause = getattr(error, "orig", error)
    codes = (getattr(cause, name, None) for name in ("sqlstate", "sqlite_errorname", "errno"))
    return " ".join([type(error).__name__, *(str(code) for code in codes if code)])


def _redact_message(record: logging.LogRecord) -> str:
    package = record.name.partition(".")[0]
    if record.name == "py.warnings" and (match := _WARNING_PATTERN.search(record.getMessage())):
        return f"{match['category']}; see {match['location']}"
    if package not in _TRUSTED_PACKAGES:
        return f"text withheld; see {record.filename}:{record.lineno}"
    if record.exc_info and package != _OWN_PACKAGE:
        # The arguments would repeat the error's text.
        return str(record.msg).partition("%")[0].partition("\n")[0].strip()
    if not isinstance(record.args, tuple) or not record.args:
        return record.getMessage()
    return str(record.msg) % tuple(
        get_error_name(value) if isinstance(value, BaseException) else value
        for value in record.args
    )


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": _redact_message(record).strip(),
        }
        fields |= {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        if record.exc_info and (error := record.exc_info[1]):
            error = getattr(error, "exc", error)  # Celery's pool wraps its errors.
            frames = traceback.extract_tb(error.__traceback__)
            fields["error"] = get_error_name(error)
            fields["trace"] = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
        return json.dumps(fields, default=str)


def configure_logging() -> None:
    """Log this package at INFO and all others at WARNING. `extra={...}` adds fields to a line."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Celery's pool logs its dead processes here, and disables this logger's propagation.
    pool_logger = logging.getLogger("multiprocessing")
    pool_logger.handlers, pool_logger.propagate = [handler], False
    logging.getLogger(_OWN_PACKAGE).setLevel(logging.INFO)
