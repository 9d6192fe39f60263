"""The `prepare` stage: decode once, resolve a repeated UID, and locate and crop the disc."""

from dataclasses import dataclass
from pathlib import Path

from opticdisc.shared.broker.steps import FUSION, PREPARE, Step
from opticdisc.shared.domain.method_names import METHODS
from opticdisc.shared.domain.statuses import FAILED, SKIPPED, UNGRADABLE
from opticdisc.shared.errors import NotAPhotographError, UnreadableError
from opticdisc.shared.images.decode import compute_fingerprint, is_same_image, read_photograph
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import (
    decisions,
    files,
    header_updates,
    job_queue,
    photographs,
    preparations,
)
from opticdisc.shared.store.database import Connection, Store
from opticdisc.shared.store.photographs import PreparationInput
from opticdisc.shared.store.preparations import NewPreparation
from opticdisc.workers import models
from opticdisc.workers.prepare.crop import prepare_photograph


@dataclass(frozen=True, kw_only=True)
class _PrepareOutput:
    # None if the file could not be read.
    preparation: NewPreparation | None = None
    # Empty if the methods are to run.
    status: str = ""
    reason: str = ""
    # For a repeated UID: the photograph that this one duplicates, or conflicts with.
    duplicate_of: int | None = None
    conflicts_with: int | None = None
    is_uid_repeated: bool = False
    is_unreadable: bool = False
    crash_cause: str = ""


class PrepareStage:
    def __init__(self, store: Store, models_dir: Path | None) -> None:
        self.store, self.models_dir = store, models_dir

    def load(self, photograph_ids: list[int]) -> dict[int, PreparationInput]:
        with self.store.read() as connection:
            return photographs.get_preparation_inputs(connection, photograph_ids)

    def compute(self, source: PreparationInput) -> _PrepareOutput:
        # One file at a time: a batch of them might not fit in memory.
        with self.store.read() as connection:
            data = photographs.read_original(connection, source.id)
        if data is None:
            return _PrepareOutput(
                status=FAILED, reason="its bytes are no longer kept; send the file again"
            )
        is_uid_repeated = source.conflicts_with is not None
        try:
            photograph = read_photograph(data)
        except (UnreadableError, NotAPhotographError) as error:
            status = SKIPPED if isinstance(error, NotAPhotographError) else FAILED
            return _PrepareOutput(
                status=status,
                reason=str(error),
                is_uid_repeated=is_uid_repeated,
                is_unreadable=status == FAILED,
            )
        fingerprint = compute_fingerprint(photograph) if source.sop_instance_uid else None
        if is_uid_repeated and fingerprint and (output := self._resolve_uid(source, fingerprint)):
            return output

        seed_xy_px = None
        if source.seed_x_px is not None and source.seed_y_px is not None:
            seed_xy_px = (source.seed_x_px, source.seed_y_px)
        prepared = prepare_photograph(photograph, self.models_dir, seed_xy_px)
        return _PrepareOutput(
            preparation=NewPreparation(
                photograph_id=source.id,
                width_px=photograph.width_px,
                height_px=photograph.height_px,
                model_version=models.get_model_version("locator", self.models_dir),
                fingerprint=fingerprint,
                prepared=prepared,
            ),
            status="" if prepared.crop else UNGRADABLE,
            reason=prepared.rejection_reason,
            is_uid_repeated=is_uid_repeated,
        )

    def make_failure(self, cause: str) -> _PrepareOutput:
        return _PrepareOutput(status=FAILED, crash_cause=cause)

    def commit(self, jobs: list[job_queue.ClaimedJob], outputs: dict[int, _PrepareOutput]) -> None:
        priorities = {job.photograph_id: job.priority for job in jobs}
        with self.store.write() as connection:
            accepted = {
                id_: outputs[id_]
                for id_ in sorted(job_queue.complete_jobs(connection, jobs) & outputs.keys())
            }
            for photograph_id, output in list(accepted.items()):
                if output.duplicate_of:
                    header_updates.adopt_duplicate_header(
                        connection, photograph_id, output.duplicate_of
                    )
                    if photographs.merge_photographs(
                        connection, photograph_id, output.duplicate_of
                    ):
                        original_id, priority = output.duplicate_of, priorities[photograph_id]
                        fusion = Step(photograph_id=original_id, name=FUSION, priority=priority)
                        job_queue.enqueue_jobs(connection, [fusion])
                    del accepted[photograph_id]
                elif output.is_unreadable and files.delete_if_superseded(connection, photograph_id):
                    # An unreadable file that has since been written again was a partial copy.
                    del accepted[photograph_id]
                elif output.is_uid_repeated:
                    photographs.set_conflict(connection, photograph_id, output.conflicts_with)
            new_preparations = [output.preparation for output in accepted.values()]
            preparations.save_preparations(connection, list(filter(None, new_preparations)))
            next_steps = [
                Step(photograph_id=id_, name=name, priority=priorities[id_])
                for id_, output in accepted.items()
                for name in (*METHODS, FUSION)
                if not output.status
            ]
            job_queue.enqueue_jobs(connection, next_steps)
            final_decisions = [
                PhotographResult.from_crash(id_, PREPARE, output.crash_cause)
                if output.crash_cause
                else PhotographResult(photograph_id=id_, status=output.status, reason=output.reason)
                for id_, output in accepted.items()
                if output.status
            ]
            if final_decisions:
                job_queue.cancel_jobs(
                    connection, [id_ for id_, output in accepted.items() if output.status]
                )
                decisions.save_decisions(connection, final_decisions)

    def list_ready_steps(self, connection: Connection, photograph_ids: list[int]) -> list[Step]:
        return job_queue.list_ready_jobs_for(connection, photograph_ids)

    def _resolve_uid(self, source: PreparationInput, fingerprint: bytes) -> _PrepareOutput | None:
        """Return None if no earlier instance with this UID is readable, as after a partial copy."""
        with self.store.read() as connection:
            instances = photographs.list_earlier_instances(
                connection, source.sop_instance_uid, source.id
            )
        conflict = None
        for instance in instances:
            try:
                other = instance.fingerprint or compute_fingerprint(
                    read_photograph(instance.data or b"")
                )
            except UnreadableError, NotAPhotographError:
                continue
            if instance.patient_id != source.patient_id:
                difference = "patient"
            elif not is_same_image(fingerprint, other):
                difference = "picture"
            elif source.eye not in ("", instance.eye):
                difference = "eye"
            else:
                return _PrepareOutput(duplicate_of=instance.id)
            conflict = conflict or _PrepareOutput(
                status=FAILED,
                reason=f"conflict: an earlier file has the same SOP Instance UID and another "
                f"{difference}; decide with `opticdisc settle`",
                conflicts_with=instance.id,
                is_uid_repeated=True,
            )
        return conflict
