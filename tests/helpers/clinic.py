"""An input and an output directory, driven by the real commands with cached measurements."""

import csv
import functools
from contextlib import contextmanager

import pytest

from opticdisc.local.runner import Runner
from opticdisc.orchestrator.review import grading
from opticdisc.shared.store import job_queue, result_reader
from opticdisc.shared.store.database import get_run_store_url, open_store
from opticdisc.workers import models
from opticdisc.workers.stages import prepare
from tests.helpers import local, photographs
from tests.helpers.local import run_cli

make_cached_jpeg = functools.cache(photographs.make_jpeg)
_result_cache = {}


def _memoize(function, get_key):
    def call_cached(*arguments):
        if (key := get_key(*arguments)) not in _result_cache:
            _result_cache[key] = function(*arguments)
        return _result_cache[key]

    return call_cached


def resume_pending_jobs(store):
    with store.write() as connection:
        job_queue.release_interrupted_jobs(connection)
    local.run_pending_jobs(store)


@contextmanager
def use_cached_measurements():
    """Run jobs in this process, and cache the results by pixel hash."""

    def run_jobs(_, store, incoming=(), on_progress=None):
        list(incoming)
        resume_pending_jobs(store)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "run_jobs", run_jobs)
        patch.setattr(Runner, "start_worker", lambda _, **__: None)
        patch.setattr(
            prepare,
            "prepare_photograph",
            _memoize(
                prepare.prepare_photograph, lambda image, *rest: (hash(image.rgb.tobytes()), rest)
            ),
        )
        patch.setattr(
            models,
            "run_method",
            _memoize(models.run_method, lambda name, crop, _: (name, hash(crop.rgb.tobytes()))),
        )
        yield


def read_csv_rows(path):
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def grade_photograph(store, photograph_id, person="Ada", *, approve=False):
    """Grade as the review page does: accept the contours if `approve`, else mark ungradable."""
    with store.read() as connection:
        case = grading.load_case(connection, photograph_id)
    proposal = (
        grading.build_approval(case, grading.Draft()) if approve else grading.build_rejection(case)
    )
    signature = grading.GradingRequest(
        person=person, request_hash=f"{person} {case.result.decision_id}"
    )
    grading.save_decision(store, case, proposal, signature)


class Clinic:
    def __init__(self, root):
        self.root_directory = root
        self.input_directory, self.output_directory = root / "in", root / "out"

    def write_input(self, path, data):
        (self.input_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (self.input_directory / path).write_bytes(data)

    def write_manifest(self, *lines):
        """Write a manifest, and return the command-line options that select it."""
        path = self.root_directory / "manifest.csv"
        path.write_text("\n".join(["file,patient_id,eye,date,patient_name", *lines]))
        return "--manifest", path

    def run_pipeline(self, *options):
        return run_cli("run", self.input_directory, "--out", self.output_directory, *options)

    def run_command(self, *arguments):
        return run_cli(*arguments, "--run", self.output_directory)

    def open_store(self):
        return open_store(get_run_store_url(self.output_directory))

    def grade_file(self, path, **options):
        with self.open_store() as store:
            grade_photograph(store, self._find_photograph_id(store, path), **options)

    def list_history(self, path):
        with self.open_store() as store, store.read() as connection:
            return result_reader.list_history(connection, self._find_photograph_id(store, path))

    def read_rows(self):
        return {row["file"]: row for row in read_csv_rows(self.output_directory / "results.csv")}

    def read_column(self, name):
        return {path: row[name] for path, row in self.read_rows().items()}

    def find_outputs_containing(self, text):
        """Return the output paths whose name or content contains `text`."""
        return [
            path
            for path in self.output_directory.rglob("*")
            if text in path.name or (path.is_file() and text.encode() in path.read_bytes())
        ]

    @staticmethod
    def _find_photograph_id(store, path):
        return next(
            file.result.photograph_id
            for file in local.list_file_results(store)
            if file.path == path
        )
