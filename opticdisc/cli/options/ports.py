"""The service's default ports, and the options that override them."""

from typing import Any

import typer

WEB_PORT, FLOWER_PORT, METRICS_PORT = 8000, 5555, 9464


def create_port_option(help_text: str, **options: Any) -> Any:
    return typer.Option(min=1, max=65_535, metavar="N", help=help_text, **options)


def create_default_port_option(server_name: str, default_port: int) -> Any:
    return create_port_option(
        f"The port of {server_name}. Default: {default_port}, or any if that is taken."
    )
