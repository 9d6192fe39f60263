"""The patient, eye and date of a photograph."""

from dataclasses import dataclass, field
from datetime import date

# Left and right, without accents or the word for "eye".
_SPELLINGS = (
    ("L LEFT LE", "R RIGHT RE"),  # English
    ("OS SINISTER", "OD DEXTER"),  # Latin
    ("OI I IZQ IZDO IZQDO IZQUIERDO IZQUIERDA", "D DER DCHO DERECHO DERECHA"),  # Spanish
    ("OG G GAUCHE", "DROIT DROITE"),  # French
    ("LA LI LINKS LINKES", "RA RECHTS RECHTES"),  # German
)
EYES: dict[str, str] = {
    spelling: eye
    for pair in _SPELLINGS
    for eye, spellings in zip("LR", pair, strict=True)
    for spelling in spellings.split()
}
MAX_TEXT_LENGTH = 256
# The circumstances of a photograph. Unlike its patient, eye and date, they do not identify it.
ACQUISITION_FIELDS = ("site", "camera", "photographer", "iop_mmhg")
# Exporters write 1, a screen's 0.26 or a printer's 0.085 when they do not know.
PLAUSIBLE_SPACING_MM = (0.001, 0.05)
# The width of retina that an image can show, from a crop around the disc to a wide field.
_PLAUSIBLE_FIELD_MM = (2.0, 30.0)


@dataclass(frozen=True, kw_only=True)
class Header:
    """Metadata from a DICOM header, a manifest or a file's name. Empty means unknown."""

    patient_id: str = ""
    patient_name: str = ""
    study_uid: str = ""
    acquisition_date: date | None = None
    # "L", "R" or empty.
    eye: str = ""
    # Millimetres of retina per pixel, only where that is plausible.
    spacing_x_mm: float | None = None
    spacing_y_mm: float | None = None
    sop_instance_uid: str = ""
    # The attributes that results must repeat, as a JSON object of keywords and text.
    dicom_json: str = ""
    # Omitted from `repr`, whose hash is stored with every file.
    site: str = field(default="", repr=False)
    camera: str = field(default="", repr=False)
    photographer: str = field(default="", repr=False)
    iop_mmhg: float | None = field(default=None, repr=False)

    def format_acquisition(self) -> str:
        """Return the `ACQUISITION_FIELDS` as text to hash; empty if none is known."""
        values = [getattr(self, name) for name in ACQUISITION_FIELDS]
        return repr(values) if any(values) else ""


def is_plausible_spacing(spacing_mm: float, width_px: int) -> bool:
    """Whether an image of `width_px` pixels of `spacing_mm` each can be one of a retina."""
    return (
        PLAUSIBLE_SPACING_MM[0] <= spacing_mm <= PLAUSIBLE_SPACING_MM[1]
        and _PLAUSIBLE_FIELD_MM[0] <= spacing_mm * width_px <= _PLAUSIBLE_FIELD_MM[1]
    )


def format_patient_name(patient_name: str) -> str:
    """DICOM separates a name's components with carets, as in Family^Given."""
    return " ".join(patient_name.replace("^", " ").split())
