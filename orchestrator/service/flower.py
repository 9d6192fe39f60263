"""Flower, read-only, showing all queues."""

from collections.abc import Iterable

from celery import Celery
from flower.app import Flower
from flower.options import default_options
from flower.urls import settings as page_settings
from flower.views.broker import BrokerView

from opticdisc.orchestrator.addresses import is_loopback, report_bind_error
from opticdisc.shared.errors import OpticDiscError

_MAX_TASKS = 10_000
_PURGE_OFFLINE_WORKER_S = 600


class _AllQueuesView(BrokerView):
    """Lists every queue. Flower's own page hides those that have no worker."""

    def get_active_queue_names(self) -> Iterable[str]:
        return [queue.name for queue in self.capp.conf.task_queues]


def serve_flower(app: Celery, *, host: str, port: int, login: str | None) -> None:
    """Serve until interrupted. `login` is "user:password"."""
    if login:
        user, _, password = login.partition(":")
        if not (user and password):
            raise OpticDiscError("Set OPTICDISC_FLOWER_LOGIN to user:password, with both parts.")
    elif not is_loopback(host):
        raise OpticDiscError(
            f"Flower needs a login to listen on {host or 'every address'}. "
            "Set OPTICDISC_FLOWER_LOGIN to user:password, or leave out --host."
        )
    options = default_options
    options.address, options.port = host, port
    options.basic_auth = [login] if login else []
    options.read_only = True
    options.max_tasks = _MAX_TASKS
    options.purge_offline_workers = _PURGE_OFFLINE_WORKER_S
    # Only the uuid column links to a task's page.
    options.tasks_columns = "name,uuid,args,state,received,runtime,worker"
    flower = Flower(capp=app, options=options, **page_settings)
    flower.add_handlers(".*", [("/broker", _AllQueuesView)])
    with report_bind_error(host, port, "--port"):
        flower.start_http_server()
    try:
        flower.start()
    finally:
        flower.stop()
