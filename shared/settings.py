"""Settings, read from environment variables that begin with OPTICDISC_.

pydantic-settings would replace `_read_environment`, but importing it takes 90 ms of CPU, a sixth of
`status`.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from opticdisc.shared.errors import OpticDiscError, describe_read_error
from opticdisc.shared.paths import check_readable, is_directory

_MODEL_SUFFIXES = (".npz", ".onnx", ".toml")


class Settings(BaseModel):
    """A field that is not given is read from its variable, unless that is empty."""

    model_config = ConfigDict(extra="forbid")

    # Contains the default store and the socket of the default broker, so that a second terminal
    # finds `opticdisc up` with no configuration.
    home: Path = Field(default_factory=lambda: Path.home() / ".opticdisc")
    database_url: str = Field(default="", repr=False)
    broker_url: str = Field(default="", repr=False)
    # A clinic's own models. None means the shipped ones.
    models_dir: Path | None = None

    # Ingestion pauses while unfinished photographs total this many bytes. A bulk import pauses at
    # half of the bytes, or at the count, which reserves capacity for live photographs.
    backlog_limit_bytes: int = Field(default=4_000_000_000, gt=0)
    backlog_limit_photographs: int = Field(default=5_000, gt=0)
    # How long a photograph that is not `measured` keeps its file's bytes.
    keep_bytes_days: float = Field(default=30, ge=0)
    # A task is killed once it has used this much CPU time, or has been idle for this long.
    step_time_limit_s: float = Field(default=20, gt=0)
    # A step fails permanently after this many unfinished attempts.
    max_attempts: int = Field(default=5, gt=0)
    # The service is unhealthy once pending work has made no progress for this long.
    stall_after_s: float = Field(default=60, gt=0, le=86_400)

    @property
    def default_database_url(self) -> str:
        return f"sqlite:///{self.home / 'opticdisc.db'}"

    @property
    def default_broker_url(self) -> str:
        return f"redis+socket://{self.home / 'redis.sock'}"

    @model_validator(mode="before")
    @classmethod
    def _read_environment(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        variables = {name.lower(): value for name, value in os.environ.items()}
        values = {name: variables.get(f"opticdisc_{name}") for name in cls.model_fields}
        return {name: value for name, value in values.items() if value} | arguments

    @model_validator(mode="after")
    def _fill_defaults(self) -> Settings:
        self.home = self.home.expanduser().absolute()
        if not (self.database_url or self.broker_url):
            self.database_url, self.broker_url = _read_service_urls(self.home / "up.json")
        self.database_url = self.database_url or self.default_database_url
        self.broker_url = self.broker_url or self.default_broker_url
        return self


def _read_service_urls(path: Path) -> tuple[str, str]:
    """Return the store's and the broker's URL as a running `opticdisc up` wrote them, if any."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        content = b""
    # A full disk or a power failure leaves an empty file, and no running service.
    if not content:
        return "", ""
    with suppress(ValueError):
        match json.loads(content):
            case {"database_url": str(database_url), "broker_url": str(broker_url)}:
                return database_url, broker_url
    # The defaults might select another store than the service's.
    raise OpticDiscError(
        f"{path} is damaged: expected JSON with database_url and broker_url. Stop `opticdisc up` "
        "if it is running, delete the file, and start the service again."
    )


def load_settings() -> Settings:
    try:
        settings = Settings()
    except ValidationError as error:
        messages = (
            f"OPTICDISC_{str(detail['loc'][0]).upper()}: {detail['msg']}."
            for detail in error.errors()
        )
        raise OpticDiscError(f"{' '.join(messages)} Correct or unset it.") from None
    except OSError as error:
        raise OpticDiscError(describe_read_error("OPTICDISC_HOME", error)) from None
    if settings.models_dir is not None:
        _check_models_directory(settings.models_dir)
    return settings


def _check_models_directory(directory: Path) -> None:
    """Fail at start-up, since a worker may first read the directory long afterwards."""
    try:
        if not is_directory(directory):
            raise OpticDiscError(
                f"OPTICDISC_MODELS_DIR names {directory}, which is not a folder. "
                "Point it at the output of `opticdisc train`, or unset it."
            )
        for path in directory.iterdir():
            if path.suffix in _MODEL_SUFFIXES:
                check_readable(path)
    except OSError as error:
        raise OpticDiscError(describe_read_error("OPTICDISC_MODELS_DIR", error)) from None
