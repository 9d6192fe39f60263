"""Serving the review page of the service or of an output directory."""

import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import uvicorn

from opticdisc.local.background_worker import LocalBackgroundWorker
from opticdisc.local.output_directory import STORE_FILE, open_directory_store
from opticdisc.orchestrator.addresses import LOOPBACK, report_bind_error
from opticdisc.orchestrator.web.app_context import AppContext
from opticdisc.orchestrator.web.auth import AuthConfig
from opticdisc.orchestrator.web.server import create_app
from opticdisc.orchestrator.web.session_manager import register_start_token
from opticdisc.shared.broker.app import create_celery_app, publish_jobs
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.logs import configure_logging
from opticdisc.shared.paths import is_file
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store import accounts, database
from opticdisc.shared.store.database import open_store


def serve_review_page(
    directory: Path | None,
    host: str,
    port: int,
    auth_config: AuthConfig,
    on_ready: Callable[[str, bool], None],
) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` gets the URL, and whether accounts exist."""
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        listener = stack.enter_context(_create_listener(host, port))
        context = _open_app_context(stack, directory)
        app = create_app(context, auth_config)
        if not auth_config.is_persistent:
            register_start_token(context.store, auth_config.token)
        configure_logging()
        # Uvicorn raises the signal again after it stops, and the directory must still be exported.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        url_host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
        url = f"http://[{url_host}]:{port}/" if ":" in url_host else f"http://{url_host}:{port}/"
        database.set_property(
            context.store, database.WEB_ADDRESS, "" if auth_config.user_header else url
        )
        on_ready(url, accounts.has_accounts(context.store))
        # The access log would show the patients that were searched for.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=3
        )
        uvicorn.Server(config).run([listener])


def _create_listener(host: str, port: int) -> socket.socket:
    with report_bind_error(host, port, "--host or --port"):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    # Asyncio sets this only on sockets that it creates. Without it, each response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _open_app_context(stack: ExitStack, directory: Path | None) -> AppContext:
    settings = load_settings()
    if directory is None:
        store = stack.enter_context(open_store(settings.database_url))
        return AppContext(store, settings, partial(publish_jobs, create_celery_app(settings)))
    if not is_file(directory / STORE_FILE):
        raise OpticDiscError(
            f"{directory} holds no opticdisc.db. Give the folder that `opticdisc run --out` wrote."
        )
    store = stack.enter_context(open_directory_store(directory))
    worker = stack.enter_context(LocalBackgroundWorker(store, settings, directory))
    return AppContext(store, settings, worker.dispatch_steps)
