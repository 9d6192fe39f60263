"""The stage of each method: computes a contour and a confidence from a stored crop."""

from pathlib import Path

from opticdisc.shared.broker.steps import Step
from opticdisc.shared.domain.records import Crop
from opticdisc.shared.store import job_queue, preparations, segmentations
from opticdisc.shared.store.database import Connection, Store
from opticdisc.shared.store.segmentations import NewSegmentation
from opticdisc.workers import models


class MethodStage:
    def __init__(self, store: Store, method: str, models_dir: Path | None) -> None:
        self.store, self.method, self.models_dir = store, method, models_dir

    def load(self, photograph_ids: list[int]) -> dict[int, Crop]:
        self._version = models.get_model_version(self.method, self.models_dir)
        with self.store.read() as connection:
            return preparations.get_crops(connection, photograph_ids)

    def compute(self, crop: Crop) -> NewSegmentation:
        return NewSegmentation(segmentation=models.run_method(self.method, crop, self.models_dir))

    def make_failure(self, cause: str) -> NewSegmentation:
        return NewSegmentation(failure=cause)

    def commit(self, jobs: list[job_queue.ClaimedJob], outputs: dict[int, NewSegmentation]) -> None:
        with self.store.write() as connection:
            ids = sorted(job_queue.complete_jobs(connection, jobs) & outputs.keys())
            segmentations.add_segmentations(
                connection, self.method, self._version, {id_: outputs[id_] for id_ in ids}
            )

    def list_ready_steps(self, connection: Connection, photograph_ids: list[int]) -> list[Step]:
        return job_queue.list_ready_fusion_jobs(connection, photograph_ids)
