"""Measures the CPU time of DICOM against JPEG, and the watcher's idle CPU time and latency.

    python -m benchmarks.pacs --photographs 96 --files 100000 --seconds 300
    python -m benchmarks.pacs --photographs 16 --files 5000 --seconds 10    # a quick run

The watcher's figures are taken for three directory layouts, each in real time.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import sqlalchemy as sa
from pydicom import uid
from threadpoolctl import threadpool_limits

from opticdisc.orchestrator.intake import walker
from opticdisc.orchestrator.intake.incoming import SUBMIT, WATCH, IncomingFile, collect_steps
from opticdisc.orchestrator.intake.intake import Intake
from opticdisc.orchestrator.intake.watcher import Watcher
from opticdisc.orchestrator.pacs import objects
from opticdisc.orchestrator.pacs.report_data import issue_report_data
from opticdisc.shared.broker.steps import MAX_BATCH_SIZE, group_into_batches, split_into_chunks
from opticdisc.shared.domain.statuses import MEASURED, SKIPPED
from opticdisc.shared.settings import load_settings
from opticdisc.shared.store import schema
from opticdisc.shared.store.database import open_store
from opticdisc.workers.stages.driver import StageRunner
from tests.helpers import dicom_files, photographs

YEAR_S = 365 * 24 * 3600
# The files per directory, and their age in seconds.
LAYOUTS = {
    "per-patient-old": (4, YEAR_S),
    "per-patient-new": (4, 0),
    "flat-new": (10**9, 0),
}
ARRIVAL_INTERVAL_S = 3
_MAX_EXTRA_POLLS = 60


def compare_dicom_with_jpeg(directory: Path, count: int, size_px: int) -> None:
    """Time intake to decision. Masks and overlays cost the same for both, and are omitted."""
    settings = load_settings()
    with open_store(f"sqlite:///{directory}/formats.db") as store:
        intake, stages = Intake(store, settings), StageRunner(store, settings)

        def measure_cpu_ms_per_file(files: list[bytes]) -> float:
            started_s = time.process_time()
            arrivals = [
                IncomingFile.from_bytes(data, source=SUBMIT, origin="", path="") for data in files
            ]
            steps = collect_steps(intake.ingest_files(arrivals))
            while steps:
                next_steps = [
                    stages.run_step(batch.name, batch.photograph_ids)
                    for batch in group_into_batches(steps)
                ]
                steps = [step for batch_steps in next_steps for step in batch_steps]
            return (time.process_time() - started_s) * 1000 / len(files)

        pairs = []
        for seeds in [[count], *split_into_chunks(range(count), MAX_BATCH_SIZE)]:
            jpegs, dicoms = zip(
                *(_encode_jpeg_and_dicom(seed, size_px) for seed in seeds), strict=True
            )
            pairs.append(
                (measure_cpu_ms_per_file(list(jpegs)), measure_cpu_ms_per_file(list(dicoms)))
            )
        # The first pair loads the models.
        jpeg_ms, dicom_ms = map(statistics.median, zip(*pairs[1:], strict=True))
        ratio = statistics.median(dicom / jpeg for jpeg, dicom in pairs[1:])
        print(f"{size_px} px: JPEG {jpeg_ms:.1f} ms, DICOM {dicom_ms:.1f} ms, ratio {ratio:.3f}")

        with store.write() as connection:
            last_id = connection.scalar(sa.select(sa.func.max(schema.photographs.c.id)))
            connection.execute(schema.decisions.update().values(status=MEASURED))
        build_times_ms = []
        for _ in range(4):
            started_s = time.process_time()
            size_bytes = sum(
                len(dicom_files.to_bytes(dataset))
                for dataset in objects.build_datasets(issue_report_data(store, last_id)).values()
            )
            build_times_ms.append((time.process_time() - started_s) * 1000)
        print(f"its three result objects: {min(build_times_ms):.0f} ms, {size_bytes / 1e6:.1f} MB")


def _encode_jpeg_and_dicom(seed: int, size_px: int) -> tuple[bytes, bytes]:
    rgb = photographs.make_photograph(seed, size_px)
    jpeg = photographs.encode_image(rgb)
    dataset = dicom_files.make_dataset(seed, rgb)
    encapsulated = dicom_files.encapsulate_frame(
        dataset, jpeg, uid.JPEGBaseline8Bit, "YBR_FULL_422"
    )
    return jpeg, dicom_files.to_bytes(encapsulated)


def time_watcher(
    directory: Path, layout: str, count: int, idle_s: float, arrival_count: int
) -> None:
    root = (directory / "export").resolve()
    with open_store(f"sqlite:///{directory}/watch.db") as store:
        paths = _create_indexed_files(store, root, count, *LAYOUTS[layout])
        queued_at: list[float] = []
        intake = Intake(store, load_settings())
        started_s = time.process_time()
        watcher = Watcher(root, intake, lambda steps: queued_at.extend(time.time() for _ in steps))
        watcher.poll_directory()
        start_cpu_s = time.process_time() - started_s

        def poll_watcher(duration_s: float, new_files: list[bytes]) -> tuple[float, list[float]]:
            written_at, started_at, initial_cpu_s = [], time.time(), time.process_time()
            while time.time() - started_at < duration_s:
                # Just after a scan, which is the worst case.
                if new_files and time.time() - started_at > ARRIVAL_INTERVAL_S * len(written_at):
                    is_flat = "/" not in paths[-1]
                    parent_directory = root if is_flat else root / f"new {len(written_at)}"
                    parent_directory.mkdir(exist_ok=True)
                    (parent_directory / f"{len(written_at)}.jpg").write_bytes(new_files.pop())
                    written_at.append(time.time())
                time.sleep(1)
                watcher.poll_directory()
            return (time.process_time() - initial_cpu_s) / (time.time() - started_at), written_at

        idle_cpu_fraction, _ = poll_watcher(idle_s, [])
        arrivals = [photographs.make_jpeg(seed, 64) for seed in range(arrival_count)]
        busy_cpu_fraction, written_at = poll_watcher(
            ARRIVAL_INTERVAL_S * len(arrivals) + 4, arrivals
        )
        # On a busy machine, the last file may be queued only after the measured interval.
        for _ in range(_MAX_EXTRA_POLLS):
            if len(queued_at) < arrival_count:
                poll_watcher(1, [])
        delay_s = max(end - start for start, end in zip(written_at, queued_at, strict=True))
        print(
            f"{count:,} files, {layout}: start {start_cpu_s:.1f} s of CPU; "
            f"at rest {idle_cpu_fraction:.1%} of a core; with a file every {ARRIVAL_INTERVAL_S} s "
            f"{busy_cpu_fraction:.1%}, queued within {delay_s:.1f} s"
        )


def _create_indexed_files(
    store, root: Path, count: int, files_per_directory: int, age_s: float
) -> list[str]:
    paths = [
        f"{index // files_per_directory}/IM{index}" if files_per_directory < count else f"IM{index}"
        for index in range(count)
    ]
    file_times = (time.time() - age_s - 10,) * 2
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
        os.utime(root / path, file_times)
        os.utime((root / path).parent, file_times)
    entries = [walker.stat_file(str(root), path) for path in paths]
    rows = [
        {
            "path_hash": entry.path_hash,
            "source": WATCH,
            "path": entry.path,
            "mtime_ns": entry.mtime_ns,
        }
        for entry in entries
    ]
    with store.write() as connection:
        connection.execute(schema.files.insert().values(status=SKIPPED), rows)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--photographs", type=int, default=96, help="0 skips this part")
    parser.add_argument("--size-px", type=int, default=2048)
    parser.add_argument("--files", type=int, default=100_000, help="0 skips this part")
    parser.add_argument("--seconds", type=float, default=300, help="idle time, for each layout")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--arrivals", type=int, default=4, help="new files, for each layout")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    threadpool_limits(1)
    if options.photographs:
        with tempfile.TemporaryDirectory() as directory:
            compare_dicom_with_jpeg(Path(directory), options.photographs, options.size_px)
    for layout in options.layouts if options.files else ():
        with tempfile.TemporaryDirectory() as directory:
            time_watcher(Path(directory), layout, options.files, options.seconds, options.arrivals)


if __name__ == "__main__":
    main()
