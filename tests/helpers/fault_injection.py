"""The `opticdisc` command with injected faults, so that the product needs no test switches.

INJECTED_FAULTS is a comma-separated list of `FAULTS` keys:

INJECTED_FAULTS="duplicate_messages" python -m tests.helpers.fault_injection worker
"""

import os
import signal
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

# The image width that triggers each fault of `inject_crash`.
FAULT_TRIGGER_WIDTHS_PX = {"kills": 601, "hangs": 602, "raises": 603}


def duplicate_messages():
    """Every message is delivered twice."""
    from celery import Celery

    send_task = Celery.send_task

    def send_twice(*args, **options):
        send_task(*args, **options)
        return send_task(*args, **options)

    Celery.send_task = send_twice


def use_spawn_start_method():
    """The pool spawns its processes, as on macOS."""
    import billiard

    billiard.set_start_method("spawn", force=True)


def throttle_cpu():
    """Each `prepare` takes THROTTLE_S of wall time, with about 5% of a core."""
    from opticdisc.workers.stages.prepare import PrepareStage

    compute = PrepareStage.compute

    def compute_throttled(stage, loaded):
        end_s = time.monotonic() + float(os.environ["THROTTLE_S"])
        while time.monotonic() < end_s:
            slice_end_s = time.process_time() + 0.02
            while time.process_time() < slice_end_s:
                pass
            time.sleep(0.4)
        return compute(stage, loaded)

    PrepareStage.compute = compute_throttled


def disable_reconciler():
    from opticdisc.orchestrator.service.reconciler import Reconciler

    Reconciler.reconcile_jobs = lambda self: None


def inject_crash():
    """Active until DISABLE_FAULTS_FILE exists. Errors hold FAULT_MESSAGE, which must not leak."""
    from opticdisc.workers import models
    from opticdisc.workers.stages import prepare

    original_prepare, run_method = prepare.prepare_photograph, models.run_method
    effects = {width_px: effect for effect, width_px in FAULT_TRIGGER_WIDTHS_PX.items()}

    def are_faults_disabled():
        return Path(os.environ["DISABLE_FAULTS_FILE"]).exists()

    def prepare_with_faults(photograph, *args):
        match None if are_faults_disabled() else effects.get(photograph.width_px):
            case "kills":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hangs":
                time.sleep(3600)
            case "raises":
                raise ValueError(os.environ["FAULT_MESSAGE"])
        return original_prepare(photograph, *args)

    def run_method_with_faults(name, crop, *args):
        if name == "eht":
            with suppress(FileExistsError):  # Only the first time.
                Path(os.environ["DISABLE_FAULTS_FILE"]).with_name("eht-failed").touch(
                    exist_ok=False
                )
                raise ValueError(os.environ["FAULT_MESSAGE"])
        return run_method(name, crop, *args)

    prepare.prepare_photograph, models.run_method = prepare_with_faults, run_method_with_faults


def stub_image_processing():
    """`prepare` and each method compute once, then sleep for SLEEP_S and return that result."""
    from opticdisc.workers.stages import method, prepare

    def replace_compute(stage_class, adapt_result=lambda result, loaded: result):
        compute, cache = stage_class.compute, {}

        def return_cached_result(stage, loaded):
            if stage not in cache:
                cache[stage] = compute(stage, loaded)
            time.sleep(float(os.environ["SLEEP_S"]))
            return adapt_result(cache[stage], loaded)

        stage_class.compute = return_cached_result

    def replace_photograph_id(result, photograph):
        return replace(result, preparation=replace(result.preparation, photograph_id=photograph.id))

    replace_compute(prepare.PrepareStage, replace_photograph_id)
    replace_compute(method.MethodStage)


FAULTS = {
    fault.__name__: fault
    for fault in (
        duplicate_messages,
        use_spawn_start_method,
        throttle_cpu,
        disable_reconciler,
        inject_crash,
        stub_image_processing,
    )
}

if __name__ == "__main__":
    for fault in os.environ["INJECTED_FAULTS"].split(","):
        FAULTS[fault]()

    from opticdisc.cli import main

    main()
