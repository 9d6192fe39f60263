"""A photograph's contours in the coordinate system of image registration, for display."""

from collections.abc import Sequence
from dataclasses import dataclass

from opticdisc.orchestrator.screening.registration import SIDE_PX
from opticdisc.shared.domain.records import CROP_SIZE_PX, Contour, CropTransform
from opticdisc.shared.results import PhotographResult
from opticdisc.shared.store import preparations, result_reader
from opticdisc.shared.store.database import Connection


@dataclass(frozen=True, kw_only=True)
class DiscView:
    result: PhotographResult
    # False where no disc was found, so that only the full photograph can be shown.
    has_detail: bool
    disc: Contour | None
    cup: Contour | None


def get_disc_views(connection: Connection, photograph_ids: Sequence[int]) -> dict[int, DiscView]:
    transforms = preparations.get_crop_transforms(connection, photograph_ids)
    return {
        photograph_id: DiscView(
            result=result,
            has_detail=photograph_id in transforms,
            disc=_to_registration_coordinates(result.disc, transforms.get(photograph_id)),
            cup=_to_registration_coordinates(result.cup_in_disc, transforms.get(photograph_id)),
        )
        for photograph_id, result in result_reader.get_results(connection, photograph_ids).items()
    }


def _to_registration_coordinates(
    contour: Contour | None, transform: CropTransform | None
) -> Contour | None:
    if contour is None or transform is None:
        return None
    return (transform.to_crop(contour) + 0.5) * (SIDE_PX / CROP_SIZE_PX)
