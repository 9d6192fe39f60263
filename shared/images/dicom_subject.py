"""Detecting DICOM photographs of another subject than the fundus, such as the eyelid or the skin.

Skipping a fundus photograph would drop its patient. One attribute may be an exporter's default, and
a slit lamp or an external camera can image the fundus, so one attribute alone is never conclusive.
"""

import functools
import re
from dataclasses import dataclass

from pydicom import Dataset

from opticdisc.shared.errors import NotAPhotographError
from opticdisc.shared.images.dicom_header import get_sequence_texts, get_text, normalise_term

# Keywords of pydicom's dictionary of PS3.16.
_DEVICE_CID, _LENS_CID, _EYE_CID, _DERMATOLOGY_CID, _BODY_CID = 4202, 4205, 4209, 4029, 4031
_OTHER_DEVICES = frozenset({
    "SlitLampBiomicroscope", "ExternalCamera", "Keratoscope", "Pupillograph", "SpecularMicroscope",
    "OperatingMicroscope",
})  # fmt: skip
_FUNDUS_REGIONS = frozenset({"Retina", "OpticNerveHead", "FoveaCentralis", "ChoroidOfEye"})
# These contain the fundus, so they are no evidence either way.
_ENCLOSING_REGIONS = frozenset({
    "Eye", "BothEyes", "EyeRegion", "OrbitalStructure", "OphthalmicArtery", "OpticCanal", "Head",
    "HeadAndNeck", "Skull", "EntireBody",
})  # fmt: skip
# Values of BodyPartExamined that are no code meaning in the context groups above.
_BODY_PART_TERMS = (
    "FACE", "NOSE", "EAR", "LIP", "MOUTH", "CHEEK", "SCALP", "BACK", "ARM", "LEG", "ELBOW", "WRIST",
    "ANKLE", "AXILLA", "BUTTOCK",
)  # fmt: skip
_FUNDUS_TEXT = re.compile(r"fundus|r[eé]tin|ma[ck]ul|papill|\bdis[ck]\b|choroid", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class OtherSubject:
    """What a header states. Unless `is_conclusive`, the pixels must confirm it."""

    # Built from the standard's terms only: a header's own text could identify the patient.
    description: str
    is_conclusive: bool

    def to_error(self) -> NotAPhotographError:
        return NotAPhotographError(
            f"not a photograph of the fundus: its header states {self.description}"
        )


@dataclass(frozen=True, kw_only=True)
class _Concept:
    cid: int
    keyword: str
    meaning: str


def detect_other_subject(dataset: Dataset) -> OtherSubject | None:
    """Return None if the header names no other subject, or names the fundus anywhere."""
    devices = _read_concepts(dataset, "AcquisitionDeviceTypeCodeSequence")
    regions = [
        *_read_concepts(dataset, "AnatomicRegionSequence"),
        *_read_concepts(dataset, "PrimaryAnatomicStructureSequence"),
        *_find_concepts([normalise_term(get_text(dataset, "BodyPartExamined"))]),
    ]
    if _states_fundus(dataset, regions):
        return None
    device_names = [device.meaning for device in devices if device.keyword in _OTHER_DEVICES]
    if get_text(dataset, "Modality") == "DMS":
        device_names.append("dermoscope")
    # An ophthalmic device does not photograph a chest, so there such a region is a default.
    is_ophthalmic = get_text(dataset, "Modality") == "OP"
    region_cids = {_EYE_CID, _DERMATOLOGY_CID} | (set() if is_ophthalmic else {_BODY_CID})
    other_regions = [
        region
        for region in regions
        if region.cid in region_cids and region.keyword not in _ENCLOSING_REGIONS
    ]
    statements = [f"the device {name}" for name in device_names[:1]]
    statements += [f"the region {region.meaning}" for region in other_regions[:1]]
    if not statements:
        return None
    # A site as specific as "Skin of forearm" is no exporter's default.
    is_skin_site = any(region.keyword.startswith("SkinOf") for region in other_regions)
    return OtherSubject(
        description=" and ".join(statements).lower(),
        is_conclusive=len(statements) > 1 or is_skin_site,
    )


def _states_fundus(dataset: Dataset, regions: list[_Concept]) -> bool:
    lenses = _read_concepts(dataset, "LensesCodeSequence")
    texts = (get_text(dataset, keyword) for keyword in ("SeriesDescription", "BodyPartExamined"))
    return (
        any(region.keyword in _FUNDUS_REGIONS for region in regions)
        or any(lens.cid == _LENS_CID and lens.keyword != "Goniolens" for lens in lenses)
        # Every code of CID 4207 is a field of the retina.
        or any(get_sequence_texts(dataset, "RelativeImagePositionCodeSequence", "CodeValue"))
        or any(_FUNDUS_TEXT.search(text) for text in texts)
    )


def _read_concepts(dataset: Dataset, sequence_keyword: str) -> list[_Concept]:
    """Match both the code value and the meaning, since exporters omit or translate either."""
    values = get_sequence_texts(dataset, sequence_keyword, "CodeValue")
    meanings = get_sequence_texts(dataset, sequence_keyword, "CodeMeaning")
    return _find_concepts([*values, *map(normalise_term, meanings)])


def _find_concepts(keys: list[str]) -> list[_Concept]:
    return [concept for key in keys if key and (concept := _load_concepts().get(key))]


@functools.cache
def _load_concepts() -> dict[str, _Concept]:
    """Index the concepts by SNOMED CT code, retired SNOMED RT code and normalised meaning."""
    # These dictionaries take 80 ms to import, and only a header with a code needs them.
    from pydicom.sr import codes
    from pydicom.sr.coding import snomed_mapping

    concepts = {
        term: _Concept(cid=_DERMATOLOGY_CID, keyword=term, meaning=term)
        for term in _BODY_PART_TERMS
    }
    for cid in (_BODY_CID, _DERMATOLOGY_CID, _EYE_CID, _LENS_CID, _DEVICE_CID):
        for keyword, code in getattr(codes, f"cid{cid}").concepts.items():
            keys = (code.value, snomed_mapping["SCT"].get(code.value), normalise_term(code.meaning))
            concept = _Concept(cid=cid, keyword=keyword, meaning=code.meaning)
            concepts |= dict.fromkeys(filter(None, keys), concept)
    return concepts
