import os
import subprocess
import time

from opticdisc.shared.timeout import JobWatchdog


def consume_cpu(cpu_s):
    end_s = time.process_time() + cpu_s
    while time.process_time() < end_s:
        pass


def test_a_job_times_out_by_cpu_time_and_not_by_wall_time():
    watchdog = JobWatchdog(os.getpid(), 0.3)
    for _ in range(3):
        time.sleep(0.15)
        consume_cpu(0.03)
        assert not watchdog.has_timed_out()

    consume_cpu(0.3)

    assert watchdog.has_timed_out()


def test_a_job_that_is_idle_for_the_timeout_times_out():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle_process:
        watchdog = JobWatchdog(idle_process.pid, 0.2)
        for _ in range(2):
            time.sleep(0.25)
            has_timed_out = watchdog.has_timed_out()

    assert has_timed_out
