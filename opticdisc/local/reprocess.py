"""Running a reprocessing job on the workers, or on this machine."""

from collections.abc import Callable
from functools import partial

from opticdisc.local.progress import show_progress
from opticdisc.local.runner import Runner
from opticdisc.local.submit import Submitter
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.rerun import reprocess
from opticdisc.shared.broker import app as broker
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.settings import load_settings


def run_reprocessing(
    job: reprocess.ReprocessingJob,
    photograph_count: int,
    *,
    locally: bool,
    log_message: Callable[[str], None],
    log_warning: Callable[[str], None],
) -> None:
    settings = load_settings()
    locally = locally or reprocess.is_run_store(job.store)
    if not locally:
        app = broker.create_celery_app(settings)
        try:
            broker.require_broker(app)
        except OpticDiscError:
            log_message("No broker answers, so this machine does the work.")
            locally = True
    with show_progress("Reprocessing", photograph_count) as on_progress:
        if locally:
            with Runner(job.store.url, settings) as runner:
                runner.run_jobs(job.store, job.enqueue_batches(), on_progress)
        else:
            sleep = Submitter(Intake(job.store, settings), app, log_warning).sleep_and_reconcile
            reprocess.publish_and_wait(
                job.store,
                job.enqueue_batches(),
                partial(broker.publish_jobs, app),
                sleep,
                on_progress,
            )
