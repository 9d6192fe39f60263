"""Runs photographs through real Redis, PostgreSQL and workers, with seeded fault injection.

    python -m benchmarks.faults --photographs 2000 --rounds 12
    python -m benchmarks.faults --photographs 200 --rounds 6 --no-reconciler    # must fail

Photographs arrive in a watched directory, and every message is delivered twice. Each fault is
injected while jobs are running: a component is killed, or suspended for 5 to 60 s. A photograph
must be decided within 30 s of a fault's end, and no longer gap may follow until the round is
complete. A round of up to 250 photographs must also be complete within 30 s.
"""

import argparse
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import sqlalchemy as sa

from benchmarks.cluster import start_cluster
from opticdisc.shared.broker.steps import PREPARE
from opticdisc.shared.store.schema import current_decisions, decisions, files, jobs, segmentations
from tests.helpers.deployment import REPOSITORY_ROOT, list_pool_processes, read_results
from tests.helpers.photographs import SIZE_PX, generate_copies, make_jpeg
from tests.helpers.servers import suspend_processes, wait_until

COMPONENTS = ("pool", "worker", "orchestrator", "redis", "postgres")
KILLS = tuple(f"kill {component}" for component in COMPONENTS)
# `submit` is suspended while it holds the intake lock.
STALLS = tuple(f"stall {component}" for component in (*COMPONENTS, "submit"))
FAULTS = KILLS + STALLS
RECOVERY_TIMEOUT_S = 30
_WORKER_COUNT = 2
_SMALL_ROUND_PHOTOGRAPHS = 250
_DISTINCT_IMAGE_COUNT = 200


@dataclass(frozen=True, kw_only=True)
class FaultResult:
    fault: str
    pending_job_count: int
    duration_s: float
    # From the fault's end until the next decision, or until no job was pending.
    recovery_s: float


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    fault_results: list[FaultResult]
    photograph_count: int
    # From the end of the last fault: the longest interval between decisions, and the time until
    # no job was pending.
    max_gap_s: float
    completion_s: float

    @property
    def is_within_timeout(self):
        delays_s = [
            self.max_gap_s,
            *(fault_result.recovery_s for fault_result in self.fault_results),
        ]
        if self.photograph_count <= _SMALL_ROUND_PHOTOGRAPHS:
            delays_s.append(self.completion_s)
        return max(delays_s) <= RECOVERY_TIMEOUT_S


@dataclass(kw_only=True)
class RunResult:
    rounds: list[RoundResult] = field(default_factory=list)
    lost_count: int = 0
    duplicate_count: int = 0
    # Rows of results.csv that differ from those of `opticdisc run` without faults.
    mismatch_count: int = 0

    @property
    def has_passed(self):
        is_within_timeout = all(round_result.is_within_timeout for round_result in self.rounds)
        return is_within_timeout and not (
            self.lost_count or self.duplicate_count or self.mismatch_count
        )


class FaultInjector:
    """Runs the service, injects faults, and restarts killed processes as a supervisor would."""

    def __init__(self, service, redis, postgres, *, reconciler, max_outage_s, stall_range_s, seed):
        self.service, self.servers = service, {"redis": redis, "postgres": postgres}
        self.faults = (
            "duplicate_messages" if reconciler else "duplicate_messages,disable_reconciler"
        )
        self.max_outage_s, self.stall_range_s = max_outage_s, stall_range_s
        self.random = random.Random(seed)
        self.watch_directory = service.directory / "watched"
        self.watch_directory.mkdir()
        self.file_count = 0
        self.workers = [self._start_worker() for _ in range(_WORKER_COUNT)]
        self.orchestrator = self._start_orchestrator()

    def _start_worker(self):
        return self.service.start("worker", "--concurrency=1", faults="duplicate_messages")

    def _start_orchestrator(self):
        return self.service.start(
            "orchestrate", "--watch", self.watch_directory, faults=self.faults
        )

    def _signal_workers(self, signal_number):
        for worker in self.workers:
            os.killpg(worker.pid, signal_number)

    def _stall_component(self, component, deferred_paths):
        """Like `_kill_component`, this is called with the workers suspended during their jobs."""
        with ExitStack() as stack:
            if component == "submit":
                stack.enter_context(hold_intake_lock(self.service.settings.database_url))
                self._add_files(deferred_paths)
            elif component == "orchestrator":
                stack.enter_context(suspend_processes(self.orchestrator))
            elif component in self.servers:
                stack.enter_context(self.servers[component].suspend_server())
            if component == "pool":
                for worker in self.workers:
                    worker.send_signal(signal.SIGCONT)
            elif component != "worker":
                self._signal_workers(signal.SIGCONT)
            time.sleep(self.random.uniform(*self.stall_range_s))
        self._signal_workers(signal.SIGCONT)

    def _kill_component(self, component):
        outage_s = self.random.uniform(0, self.max_outage_s)
        if component == "pool":
            for process in itertools.chain(*map(list_pool_processes, self.workers)):
                process.kill()
            self._signal_workers(signal.SIGCONT)
        elif component == "worker":
            for worker in self.workers:
                self.service.kill(worker)
            time.sleep(outage_s)
            self.workers = [self._start_worker() for _ in self.workers]
        elif component == "orchestrator":
            self.service.kill(self.orchestrator)
            self._signal_workers(signal.SIGCONT)
            time.sleep(outage_s)
            self.orchestrator = self._start_orchestrator()
        else:
            self.servers[component].stop()
            self._signal_workers(signal.SIGCONT)
            time.sleep(outage_s)
            self.servers[component].start()

    def _add_files(self, paths):
        self.file_count += len(paths)
        for path in paths:
            (self.watch_directory / path.name).hardlink_to(path)

    def inject_fault(self, batch, fault, timeout_s):
        """Add the files in `batch`, inject `fault` during a random job, and wait for recovery."""
        max_photograph_id = (
            self.service.fetch_rows(sa.select(sa.func.max(files.c.photograph_id)))[0][0] or 0
        )
        kind, component = fault.split()
        # Some files must block on the lock.
        batch, deferred_paths = (batch[::2], batch[1::2]) if component == "submit" else (batch, [])
        self._add_files(batch)
        # In the first half, so that some jobs remain.
        is_target = jobs.c.photograph_id >= max_photograph_id + self.random.randint(
            1, (len(batch) + 1) // 2
        )
        running_conditions = [is_target, jobs.c.started_at.is_not(None)]
        if self.random.random() < 0.5:
            running_conditions.append(jobs.c.step != PREPARE)
        progress_query = sa.select(
            _build_count_query(jobs, *running_conditions),
            _build_count_query(files),
            _build_count_query(jobs, is_target),
        )

        def is_ready_for_fault():
            running_count, file_count, pending_count = self.service.fetch_rows(progress_query)[0]
            return running_count or (file_count == self.file_count and not pending_count)

        def suspend_workers_if_ready():
            if is_ready_for_fault():
                self._signal_workers(signal.SIGSTOP)
                if is_ready_for_fault():
                    return True
                self._signal_workers(signal.SIGCONT)
            return False

        # A large batch is polled less often, to save CPU.
        poll_interval_s = max(0.02, len(batch) / 2000)
        with suppress(TimeoutError):
            wait_until(
                suspend_workers_if_ready,
                timeout_s=2 * RECOVERY_TIMEOUT_S + len(batch),
                interval_s=poll_interval_s,
            )
        pending_job_count, injected_s = self.service.count_rows(jobs), time.monotonic()
        if kind == "kill":
            self._kill_component(component)
        else:
            self._stall_component(component, deferred_paths)
        duration_s = time.monotonic() - injected_s
        recovery_s = next(self.measure_gaps_s(timeout_s), 0.0)
        return FaultResult(
            fault=fault,
            pending_job_count=pending_job_count,
            duration_s=duration_s,
            recovery_s=recovery_s,
        )

    def measure_gaps_s(self, timeout_s):
        """Yield the gap before each decision, until all are made or a gap exceeds `timeout_s`."""
        decided_count, last_decision_s = (
            self.service.count_rows(current_decisions),
            time.monotonic(),
        )
        while decided_count < self.file_count:
            time.sleep(0.2)
            new_decided_count, gap_s = (
                self.service.count_rows(current_decisions),
                time.monotonic() - last_decision_s,
            )
            if new_decided_count > decided_count:
                decided_count, last_decision_s = new_decided_count, time.monotonic()
                yield gap_s
            elif gap_s > timeout_s:
                yield gap_s
                return


@contextmanager
def hold_intake_lock(database_url):
    command = [sys.executable, "-m", "benchmarks.scripts.lock_intake", database_url]
    with subprocess.Popen(
        command, cwd=REPOSITORY_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"locked\n"
        yield


def _build_count_query(table, *conditions):
    return sa.select(sa.func.count()).select_from(table).where(*conditions).scalar_subquery()


def generate_schedule(rounds, seed):
    """Return rounds of one to three faults, in which all faults are equally frequent."""
    generator = random.Random(seed)
    kinds = itertools.chain.from_iterable(
        generator.sample(FAULTS, len(FAULTS)) for _ in itertools.count()
    )
    return [list(itertools.islice(kinds, generator.randint(1, 3))) for _ in range(rounds)]


def run_fault_schedule(
    service,
    redis,
    postgres,
    paths,
    schedule,
    *,
    seed=0,
    reconciler=True,
    max_outage_s=8.0,
    stall_range_s=(5, 60),
    timeout_s=2 * RECOVERY_TIMEOUT_S,
    on_round=lambda round_result: None,
):
    injector = FaultInjector(
        service,
        redis,
        postgres,
        reconciler=reconciler,
        max_outage_s=max_outage_s,
        stall_range_s=stall_range_s,
        seed=seed,
    )
    batch_count = sum(map(len, schedule))
    batches = (paths[start::batch_count] for start in range(batch_count))
    run_result = RunResult()
    for faults in schedule:
        initial_count = injector.file_count
        fault_results = [injector.inject_fault(next(batches), fault, timeout_s) for fault in faults]
        first_gap_s = fault_results[-1].recovery_s
        gaps_s = [
            first_gap_s,
            *(injector.measure_gaps_s(timeout_s) if first_gap_s <= timeout_s else ()),
        ]
        round_result = RoundResult(
            fault_results=fault_results,
            photograph_count=injector.file_count - initial_count,
            max_gap_s=max(gaps_s),
            completion_s=sum(gaps_s),
        )
        run_result.rounds.append(round_result)
        on_round(round_result)

    run_result.lost_count = len(paths) - service.count_rows(current_decisions)
    for key in (
        [decisions.c.photograph_id],
        [segmentations.c.photograph_id, segmentations.c.method],
    ):
        run_result.duplicate_count += len(
            service.fetch_rows(sa.select(*key).group_by(*key).having(sa.func.count() > 1))
        )
    if not run_result.lost_count:
        run_result.mismatch_count = _count_mismatched_rows(service, paths)
    return run_result


def write_files(directory, count, size_px=SIZE_PX):
    """Write distinct files of a few images, so that the reference run is short."""
    directory.mkdir()
    images = [make_jpeg(seed, size_px) for seed in range(min(count, _DISTINCT_IMAGE_COUNT))]
    for name, data in generate_copies(images, count):
        (directory / name).write_bytes(data)
    return sorted(directory.iterdir())


def _count_mismatched_rows(service, paths):
    image_directory = service.directory / "images"
    image_directory.mkdir()
    for path in paths[:_DISTINCT_IMAGE_COUNT]:
        (image_directory / path.name).hardlink_to(path)
    run_process = service.start("run", image_directory, "--out", service.directory / "expected")
    service.run("export", "--out", service.directory / "actual")
    assert run_process.wait() == 0, service.read_log()
    actual_rows = read_results(service.directory / "actual")
    expected_rows = read_results(service.directory / "expected")
    blank_path_columns = dict.fromkeys(("file", "folder", "mask", "overlay"))
    return abs(len(actual_rows) - len(paths)) + sum(
        actual_rows.get(path.name, {}) | blank_path_columns
        != expected_rows[paths[index % _DISTINCT_IMAGE_COUNT].name] | blank_path_columns
        for index, path in enumerate(paths)
    )


def _print_round(result):
    for fault in result.fault_results:
        print(
            f"{fault.fault:<20}for {fault.duration_s:4.1f} s with {fault.pending_job_count:5} "
            f"pending: recovered after {fault.recovery_s:.1f} s"
        )
    print(
        f"  longest gap {result.max_gap_s:.1f} s; {result.photograph_count} photographs finished "
        f"after {result.completion_s:.1f} s; load {os.getloadavg()[0]:.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--photographs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--size-px", type=int, default=SIZE_PX)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-reconciler", action="store_true")
    options = parser.parse_args()
    with start_cluster() as (service, redis, postgres):
        paths = write_files(service.directory / "all", options.photographs, options.size_px)
        schedule = generate_schedule(options.rounds, options.seed)
        run_result = run_fault_schedule(
            service,
            redis,
            postgres,
            paths,
            schedule,
            seed=options.seed,
            reconciler=not options.no_reconciler,
            on_round=_print_round,
        )
    print(
        f"lost {run_result.lost_count}, duplicated {run_result.duplicate_count}, "
        f"different rows {run_result.mismatch_count}"
    )
    print("passed" if run_result.has_passed else "FAILED")
    sys.exit(not run_result.has_passed)


if __name__ == "__main__":
    main()
