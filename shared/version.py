"""The installed release."""

from functools import cache


@cache
def get_software_version() -> str:
    # Imported here, so that commands which store no result do not wait for it.
    from importlib.metadata import version

    return version("opticdisc")
