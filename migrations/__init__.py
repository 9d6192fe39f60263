"""Alembic revisions of the store. Each file's name begins with its revision: 0001, 0002..."""

from pathlib import Path
from typing import Any

_DIRECTORY = Path(__file__).parent

REVISIONS = sorted(path.name[:4] for path in _DIRECTORY.glob("versions/[0-9][0-9][0-9][0-9]_*.py"))


def build_alembic_config(connection: Any) -> Any:
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_DIRECTORY).replace("%", "%%"))
    return config


def upgrade(connection: Any, revision: str = "head") -> None:
    """Upgrade within the caller's transaction, so that the upgrade is atomic."""
    from alembic import command

    command.upgrade(build_alembic_config(connection), revision)
