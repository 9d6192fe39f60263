"""The `opticdisc` command.

Each subcommand is the function of its own name in the module of that name. The module is imported
only when the subcommand is invoked, so that none pays for the imports of another.
"""

import gc
import os
import signal
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import typer

# The first sentence of each subcommand's help, so that `--help` imports none of them.
COMMAND_SUMMARIES = {
    "run": "Measure photographs on this machine, with no server.",
    "merge": "Combine the shards of a run, or several runs, into one output directory.",
    "submit": "Queue photographs for the workers.",
    "pull": "Retrieve an archive, or a patient's earlier visits, from a PACS.",
    "export": "Write what `run` writes, from any store.",
    "sheet": "Write a patient's action, eyes and trend on one A4 page, to print or to hand on.",
    "referral": "Record a referral's progress, or refer or clear a patient.",
    "stats": "Show the volume, and the rates of retake, review and referral.",
    "web": "Serve the review page and its JSON API.",
    "link": "Print a link that logs in to the review page.",
    "user": "Manage the accounts of the review page.",
    "audit": "Export the audit log: who viewed or changed what, and when.",
    "fuse": "Decide again from the stored results, by another policy.",
    "reprocess": "Run one retrained method on the stored crops, and fuse again.",
    "explain": "Show why a photograph has its result, with a picture of all outlines.",
    "up": "Run the whole service on this machine.",
    "worker": "Serve the queues as a Celery worker.",
    "orchestrate": "Take photographs in, see that none is lost, and deliver results.",
    "flower": "Show the queues, workers and tasks in Flower.",
    "status": "Show counts, queues, workers and failures.",
    "retry": "Send failed photographs and failed methods through again.",
    "migrate": "Upgrade the store, queued work included.",
    "settle": "List or settle conflicts: two files with one SOP Instance UID that differ.",
    "correct": "Correct whose photograph it is, which eye, or its date.",
    "merge-patients": "File all of one patient under another, or list likely merges.",
    "forget": "Remove a patient, or all that is older than a date, from the store for good.",
    "evaluate": "Score every method and the fusion against graders' marks.",
    "train": "Train the locator and the methods, and learn the policies.",
    "tune": "Fit a policy to your own camera and graders.",
    "policy": "Show policies: the shipped ones, and those that a store has used.",
}


def build_app() -> typer.Typer:
    # Imported here, so that `main` handles Ctrl-C before the slow imports start.
    from opticdisc.cli.application import create_app

    return create_app()


def main() -> None:
    """Run a subcommand, and convert an expected exception into one message and an exit code."""
    # Until the subcommand starts, Ctrl-C ends the process directly. During an import, a
    # KeyboardInterrupt would print a traceback, or become an extension module's ImportError.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from opticdisc.shared.suspension import install_suspend_handler

    # Parallelism is by process, and idle BLAS threads busy-wait.
    if sys.argv[1:2] != ["train"]:
        for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
            os.environ.setdefault(variable, "1")
    install_suspend_handler()
    try:
        build_app()(prog_name="opticdisc")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        # Imported here because it imports SQLAlchemy, which `--help` does not need.
        from opticdisc.local.errors import describe_error

        if (message := describe_error(error)) is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)
    finally:
        # Skips the garbage collection at exit, which adds 0.45 s of CPU to a `run` of 1.8 s.
        gc.freeze()
