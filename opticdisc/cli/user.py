"""`opticdisc user`: the accounts of the review page."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from opticdisc.cli.options.stores import RunDirectory, open_store_without_refresh
from opticdisc.cli.output.cells import format_table
from opticdisc.orchestrator.web import credentials
from opticdisc.orchestrator.web.session_manager import MAX_NAME_LENGTH, Role, sanitize_name
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.store import accounts
from opticdisc.shared.store.audit_log import get_system_user

user = typer.Typer(
    name="user",
    help="Manage the accounts of the review page.",
    epilog="Example: opticdisc user add ana --role grader --run results/",
    no_args_is_help=True,
)

_Name = Annotated[str, typer.Argument(metavar="NAME")]
_ROLE_HELP = "A viewer reads. A grader also grades, uploads and records referrals."


@user.command("add")
def add_user(
    name: _Name,
    role: Annotated[Role, typer.Option(help=_ROLE_HELP)] = Role.VIEWER,
    no_password: Annotated[
        bool, typer.Option("--no-password", help="For a script, or a user behind --user-header.")
    ] = False,
    run_directory: RunDirectory = None,
) -> None:
    """Add an account. The password is prompted for, or read from standard input.

    Once an account exists, the shared link and token no longer log in.

    Example: opticdisc user add ana --role grader --run results/
    """
    if not name or name != sanitize_name(name):
        raise OpticDiscError(
            f"NAME is {name!r}. Give 1 to {MAX_NAME_LENGTH} printable characters, with no space "
            "at either end."
        )
    with open_store_without_refresh(run_directory) as store:
        is_first = not accounts.has_accounts(store)
        password_hash = "" if no_password else credentials.hash_password(_read_password())
        account = accounts.Account(name, role.value, password_hash)
        accounts.add_account(store, account, get_system_user())
    typer.echo(f"Added {name} as {role}.")
    if is_first:
        typer.echo("From now on everyone needs an account: the shared link and token are refused.")


@user.command("list")
def list_users(run_directory: RunDirectory = None) -> None:
    """List the accounts.

    Example: opticdisc user list --run results/
    """
    with open_store_without_refresh(run_directory) as store:
        rows = [
            (
                account.name,
                account.role,
                "disabled" if account.is_disabled else "enabled",
                *("yes" if x else "no" for x in (account.password_hash, account.token_hash)),
            )
            for account in accounts.list_accounts(store)
        ]
    header = ("name", "role", "status", "password", "API token")
    typer.echo("\n".join(format_table([header, *rows])) if rows else "There is no account.")


@user.command("disable")
def disable_user(name: _Name, run_directory: RunDirectory = None) -> None:
    """Disable an account, end its logins and revoke its API token. Its decisions stay.

    Example: opticdisc user disable ana --run results/
    """
    _update_account(run_directory, name, "disabled", is_disabled=True, token_hash="")


@user.command("enable")
def enable_user(name: _Name, run_directory: RunDirectory = None) -> None:
    """Enable an account that is disabled, or locked after failed logins.

    Example: opticdisc user enable ana --run results/
    """
    _update_account(run_directory, name, "enabled", is_disabled=False)


@user.command("role")
def set_role(
    name: _Name,
    role: Annotated[Role, typer.Option(help=_ROLE_HELP)],
    run_directory: RunDirectory = None,
) -> None:
    """Change an account's role.

    Example: opticdisc user role ana --role admin --run results/
    """
    _update_account(run_directory, name, f"role set to {role}", role=role.value)


@user.command("password")
def set_password(name: _Name, run_directory: RunDirectory = None) -> None:
    """Set a new password, read as by `add`, and end the account's logins.

    Example: opticdisc user password ana --run results/
    """
    password_hash = credentials.hash_password(_read_password())
    _update_account(run_directory, name, "password changed", password_hash=password_hash)


@user.command("token")
def set_token(
    name: _Name,
    revoke: Annotated[bool, typer.Option("--revoke", help="Issue no new token.")] = False,
    run_directory: RunDirectory = None,
) -> None:
    """Revoke an account's API token, and print a new one. It cannot be shown again.

    Example: opticdisc user token ana --run results/
    """
    if revoke:
        _update_account(run_directory, name, "API token revoked", token_hash="")
        return
    token = credentials.generate_api_token()
    token_hash = credentials.hash_api_token(token)
    with open_store_without_refresh(run_directory) as store:
        if not accounts.find_enabled_account(store, name):
            raise OpticDiscError(f"No enabled account is {name!r}. See `opticdisc user list`.")
        description = "API token issued"
        accounts.update_account(store, name, get_system_user(), description, token_hash=token_hash)
    typer.echo(token)


def _update_account(
    run_directory: Path | None, name: str, description: str, **values: object
) -> None:
    with open_store_without_refresh(run_directory) as store:
        accounts.update_account(store, name, get_system_user(), description, **values)
    typer.echo(f"{name}: {description}.")


def _read_password() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))
    if not (password := sys.stdin.readline().rstrip("\r\n")):
        raise OpticDiscError("Standard input has no password. Send it as the first line.")
    return password
