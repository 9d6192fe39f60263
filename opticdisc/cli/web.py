"""`opticdisc web`: serving the review page."""

import os
import secrets
from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.ports import WEB_PORT
from opticdisc.local.web_server import serve_review_page
from opticdisc.orchestrator.addresses import LOOPBACK, choose_port, is_loopback
from opticdisc.orchestrator.web.auth import AuthConfig
from opticdisc.shared.errors import OpticDiscError


def web(
    directory: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="The --out of a run. [default: the service's store]"),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=65535, help=f"[default: {WEB_PORT}, if free]"),
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", envvar="OPTICDISC_WEB_HOST", help="Where to listen.")
    ] = LOOPBACK,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            envvar="OPTICDISC_WEB_ALLOW_HOST",
            help="A name that the page is reached by, besides localhost. May be repeated.",
        ),
    ] = None,
    user_header: Annotated[
        str,
        typer.Option(
            metavar="HEADER",
            envvar="OPTICDISC_WEB_USER_HEADER",
            help="Let in only a reverse proxy, which names the user in this header and sends "
            "OPTICDISC_WEB_TOKEN as a bearer token.",
            show_default=False,
        ),
    ] = "",
    # `up` generates the token, so that its link stays valid after a restart of this process.
    start_token: Annotated[str, typer.Option(envvar="OPTICDISC_WEB_START_TOKEN", hidden=True)] = "",
) -> None:
    """Serve the review page and its JSON API.

    It prints a link that logs you in, and `opticdisc link` prints another. OPTICDISC_WEB_TOKEN
    sets a lasting token instead.

    Example: opticdisc web results/
    """
    configured_token = os.environ.get("OPTICDISC_WEB_TOKEN", "").strip()
    if user_header and not configured_token:
        raise OpticDiscError(
            "--user-header trusts only a proxy that knows the token. Set OPTICDISC_WEB_TOKEN, "
            "and have the proxy send it as `Authorization: Bearer TOKEN`."
        )
    auth_config = AuthConfig(
        token=configured_token or start_token or secrets.token_urlsafe(24),
        is_persistent=bool(configured_token),
        hosts=(host, *(allow_host or ())),
        user_header=user_header,
    )
    # A service's output is logged, so it must not contain the token.
    login_suffix = f"?token={auth_config.token}"
    if configured_token or start_token:
        login_suffix = "" if user_header else " (`opticdisc link` prints a link that logs you in)"
    if port is None:
        port = choose_port(None, WEB_PORT, "--port") if is_loopback(host) else WEB_PORT

    def print_url(url: str, has_accounts: bool) -> None:
        suffix = "" if has_accounts else login_suffix
        typer.echo(f"The review page is at {url}{suffix}\nCtrl-C stops it.")

    serve_review_page(directory, host, port, auth_config, on_ready=print_url)
