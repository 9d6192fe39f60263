"""Measuring one photograph."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import cv2
from threadpoolctl import ThreadpoolController

from opticdisc.api.arguments import ImageSource, parse_eye_argument, read_content
from opticdisc.api.result import Result
from opticdisc.shared.decision.policy import Policy, load_policy
from opticdisc.shared.domain.statuses import FAILED, SKIPPED
from opticdisc.shared.errors import NotAPhotographError, UnreadableError
from opticdisc.shared.header import Header
from opticdisc.shared.images.cup_masks import CupError, SuppliedCup, read_cup
from opticdisc.shared.images.decode import from_array, read_photograph
from opticdisc.shared.images.header_reader import read_header
from opticdisc.shared.results import PhotographResult
from opticdisc.workers import pipeline


def analyse(
    photograph: ImageSource,
    *,
    eye: str | None = None,
    policy: str | Path = "default",
    cup: ImageSource | None = None,
    models_dir: str | Path | None = None,
) -> Result:
    """Measure one photograph: a path, a file's bytes, or an RGB array of (rows, columns, 3).

    A file that cannot be measured gives a result with the status and reason that `run` gives it.
    `eye` is L or R, and applies if the file's header has none. `cup` is a cup mask's path,
    bytes or array. `models_dir` defaults to OPTICDISC_MODELS_DIR.
    """
    return Analyser.from_arguments(policy, models_dir).analyse_photograph(
        photograph, parse_eye_argument(eye), cup
    )


@dataclass(frozen=True)
class Analyser:
    policy: Policy
    models_dir: Path | None

    @classmethod
    def from_arguments(cls, policy: str | Path, models_dir: str | Path | None) -> Analyser:
        configured_dir = models_dir or os.environ.get("OPTICDISC_MODELS_DIR")
        directory = Path(configured_dir) if configured_dir else None
        return cls(load_policy(policy, directory), directory)

    def analyse_photograph(
        self,
        photograph: ImageSource,
        eye: str,
        cup: ImageSource | None,
        path_columns: Mapping[str, str] | None = None,
    ) -> Result:
        """`path_columns` precede the other columns of the result."""
        header = Header()
        try:
            content = read_content(photograph)
            if isinstance(content, bytes):
                header = read_header(content)
                decoded = read_photograph(content)
            else:
                decoded = from_array(content)
        except (UnreadableError, NotAPhotographError) as error:
            status = SKIPPED if isinstance(error, NotAPhotographError) else FAILED
            rejection = PhotographResult(status=status, reason=str(error), software_version="")
            return Result(
                _add_metadata(rejection, error.header or header, eye), path_columns=path_columns
            )
        with _limit_to_one_thread():
            output = pipeline.segment_photograph(decoded, self.models_dir, _read_supplied_cup(cup))
            result = pipeline.decide_result(output, self.policy, self.models_dir)
        candidates = output.fusion_input.results if output.prepared.crop else None
        return Result(_add_metadata(result, header, eye), candidates, output.prepared, path_columns)


def _add_metadata(result: PhotographResult, header: Header, eye: str) -> PhotographResult:
    metadata = {
        name: value
        for name, value in vars(header).items()
        if name in PhotographResult.__dataclass_fields__
    }
    metadata["eye"] = header.eye or eye
    return replace(result, **metadata)


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    """Cached, because scanning the loaded libraries takes 1.9 ms of CPU, 4% of a photograph."""
    return ThreadpoolController()


@contextmanager
def _limit_to_one_thread() -> Iterator[None]:
    """Threads mostly spin on images this small. The caller's settings are restored on exit."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with _get_threadpool_controller().limit(limits=1):
            yield
    finally:
        cv2.setNumThreads(thread_count)


def _read_supplied_cup(mask: ImageSource | None) -> SuppliedCup | CupError | None:
    try:
        return None if mask is None else read_cup(read_content(mask))
    except CupError as error:
        return error
