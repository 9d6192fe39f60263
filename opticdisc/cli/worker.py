"""`opticdisc worker`: serving the queues."""

from typing import Annotated

import typer

from opticdisc.local.cpu_count import get_cpu_count
from opticdisc.shared.broker.steps import STEPS
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.logs import configure_logging
from opticdisc.shared.settings import load_settings
from opticdisc.workers.tasks import run_worker


def worker(
    queues: Annotated[
        str, typer.Option(metavar="LIST", help="The queues to serve, with commas between.")
    ] = ",".join(STEPS),
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Processes. [default: every core]")
    ] = None,
) -> None:
    """Serve the queues as a Celery worker.

    It needs the broker and the store, and no shared disk.

    Example: opticdisc worker --queues asm,eht --concurrency 4
    """
    queue_names = list(dict.fromkeys(queues.lower().replace(",", " ").split()))
    if not queue_names or not set(queue_names) <= set(STEPS):
        raise OpticDiscError(f"--queues is {queues!r}. Choose from {','.join(STEPS)}.")

    settings = load_settings()
    configure_logging()
    raise typer.Exit(run_worker(settings, queue_names, concurrency or get_cpu_count()))
