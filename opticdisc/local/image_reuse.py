"""Copying the masks and overlays that other output directories already have."""

import shutil
from contextlib import closing
from pathlib import Path

from opticdisc.local.runner import Runner
from opticdisc.orchestrator.export.rendering import RenderRequest
from opticdisc.orchestrator.intake.own_output import EXPORT_INDEX_NAME
from opticdisc.shared.paths import path_exists
from opticdisc.shared.settings import Settings
from opticdisc.shared.store.database import Store
from opticdisc.shared.store.export_index import DiskSorter, ExportIndexFile

_PAGE_SIZE = 1000
_MAX_ID = 2**63 - 1


class ImageReusingRunner(Runner):
    """Renders only what no source has at the same revision. Rendering is half of a merge's CPU."""

    def __init__(self, database_url: str, settings: Settings, process_count: int | None) -> None:
        super().__init__(database_url, settings, process_count)
        # The mask and the overlay, by photograph id and revision.
        self._images: DiskSorter[tuple[Path, Path]] = DiskSorter()

    def add_source(self, directory: Path, photograph_id_offset: int) -> None:
        if not path_exists(directory / EXPORT_INDEX_NAME):
            return
        with closing(ExportIndexFile(directory / EXPORT_INDEX_NAME)) as index:
            after_id = 0
            while entries := index.get_entries(after_id, _MAX_ID, _PAGE_SIZE):
                after_id = max(entries)
                for entry in entries.values():
                    photograph_id, _, revision = (entry.render_hash or "").partition(".")
                    if revision:
                        paths = directory / entry.mask, directory / entry.overlay
                        self._images.add(paths, int(photograph_id) + photograph_id_offset, revision)

    def render_images(self, store: Store, render_requests: list[RenderRequest]) -> None:
        super().render_images(store, [x for x in render_requests if not self._copy_images(x)])

    def close(self) -> None:
        super().close()
        self._images.close()

    def _copy_images(self, request: RenderRequest) -> bool:
        result = request.result
        if not (paths := self._images.get(result.photograph_id or 0, str(result.revision))):
            return False
        mask, overlay = paths
        copies = {overlay: request.overlay} | ({} if result.disc is None else {mask: request.mask})
        if not all(map(path_exists, copies)):
            return False
        for source, target in copies.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        return True
