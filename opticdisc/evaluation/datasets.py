"""Labelled sets: `labels.csv`, `images/<id>.*` and `masks/<id>.png` (0, 128 rim, 255 cup)."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from opticdisc.evaluation.segmentation_metrics import Reference
from opticdisc.shared.csv_input import Row, read_table
from opticdisc.shared.domain.records import Photograph
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.header import EYES
from opticdisc.shared.images.decode import read_photograph
from opticdisc.shared.images.nerve_masks import read_nerve_mask
from opticdisc.shared.paths import list_directory, path_exists

_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
# The accepted spellings of each column's values. An empty cell is always allowed.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
}
_GLAUCOMA: dict[str, bool | None] = {
    **dict.fromkeys(("glaucoma", "glaucomatous"), True),
    **dict.fromkeys(("normal", "healthy", "non-glaucoma", "no glaucoma"), False),
    **dict.fromkeys(("suspect", "glaucoma suspect", "other", "unknown"), None),
}
_LATERALITIES = {spelling.lower(): laterality for spelling, laterality in EYES.items()}
_COLUMNS = (
    *("split", "cup", "cdr", "diagnosis", "eye", "patient", "camera", "quality", "sampled"),
    *("disc_x", "disc_y", "fovea_x", "fovea_y"),
)


@dataclass(frozen=True, kw_only=True)
class Label:
    set_name: str
    id: str
    image: Path
    mask: Path | None = None
    has_cup_annotation: bool = True
    # Replaces the mask in sets that annotate only the disc's centre.
    disc_xy_px: tuple[float, float] | None = None
    fovea_xy_px: tuple[float, float] | None = None
    # The graders' CDR, used where no mask annotates the cup.
    cdr: float | None = None
    has_glaucoma: bool | None = None
    laterality: str = ""
    patient: str = ""
    camera: str = ""
    quality: str = ""
    # False for a photograph that was graded because it was uncertain, and so is not representative.
    is_sampled: bool = True


def _index_files_by_stem(directory: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for path in sorted(list_directory(directory)):
        files[path.stem.casefold()].append(path)
    return files


def _find_file(row: Row, files: dict[str, list[Path]]) -> Path | None:
    matches = files.get(row["id"].casefold(), [])
    if len(matches) > 1:
        raise row.make_error(f"{matches[0].name} and {matches[1].name} share this id; remove one")
    return matches[0] if matches else None


def _parse_boolean(row: Row, column: str) -> bool:
    """An empty cell means yes."""
    text = row[column].lower().replace(",", ".").removesuffix(".00").removesuffix(".0")
    if text and text not in _BOOLEANS:
        raise row.make_error(f"{column} is {row[column]!r}; write 1 for yes and 0 for no")
    return _BOOLEANS.get(text, True)


def _parse_choice[Value](row: Row, column: str, choices: Mapping[str, Value]) -> Value | None:
    text = " ".join(row[column].lower().split())
    if text and text not in choices:
        raise row.make_error(f"{column} is {row[column]!r}; write one of: {', '.join(choices)}")
    return choices.get(text)


def _parse_point(row: Row, name: str) -> tuple[float, float] | None:
    x_px, y_px = row.parse_number(f"{name}_x"), row.parse_number(f"{name}_y")
    return None if x_px is None or y_px is None else (x_px, y_px)


def _parse_cdr(row: Row) -> float | None:
    cdr = row.parse_number("cdr")
    if cdr is not None and not 0 <= cdr <= 1:
        raise row.make_error(f"cdr is {row['cdr']!r}; write it as a ratio from 0 to 1")
    return cdr


def _find_label_table(directory: Path) -> Path:
    csv_path, workbook_path = directory / "labels.csv", directory / "labels.xlsx"
    if path_exists(csv_path) and path_exists(workbook_path):
        raise OpticDiscError(f"{directory} holds both labels.csv and labels.xlsx. Remove one.")
    return workbook_path if path_exists(workbook_path) else csv_path


def read_set(directory: Path, split: str) -> list[Label]:
    """Return the labels of `split`, which may be `all`, sorted by id."""
    rows = read_table(_find_label_table(directory), required=("id",), optional=_COLUMNS)
    images = _index_files_by_stem(directory / "images")
    masks = _index_files_by_stem(directory / "masks")
    # Custom split names, such as folds, are accepted only if `split` is itself a custom name.
    splits = _SPLITS if split in _SPLITS else None
    labels: dict[str, Label] = {}
    for row in rows:
        if split != "all":
            row_split = _parse_choice(row, "split", splits) if splits else row["split"].lower()
            # A row that names no split belongs to every split.
            if row_split and row_split != _SPLITS.get(split, split):
                continue
        image, mask = _find_file(row, images), _find_file(row, masks)
        if image is None:
            raise row.make_error(f"there is no images/{row['id']}.*; add it or remove the row")
        if masks and not mask and not _parse_point(row, "disc") and _parse_cdr(row) is None:
            raise row.make_error(f"there is no masks/{row['id']}.png; add it or remove the row")
        if image.stem in labels:
            raise row.make_error(f"the id {row['id']} stands twice; remove one")
        labels[image.stem] = Label(
            set_name=directory.resolve().name,
            id=image.stem,
            image=image,
            mask=mask,
            has_cup_annotation=_parse_boolean(row, "cup"),
            disc_xy_px=_parse_point(row, "disc"),
            fovea_xy_px=_parse_point(row, "fovea"),
            cdr=_parse_cdr(row),
            has_glaucoma=_parse_choice(row, "diagnosis", _GLAUCOMA),
            laterality=_parse_choice(row, "eye", _LATERALITIES) or "",
            patient=row["patient"],
            camera=row["camera"],
            quality=row["quality"].lower(),
            is_sampled=_parse_boolean(row, "sampled"),
        )
    return [labels[key] for key in sorted(labels)]


def read_sets(directories: Iterable[Path], split: str) -> list[Label]:
    labels = [label for directory in directories for label in read_set(directory, split.lower())]
    if not labels:
        raise OpticDiscError(
            f"These sets have no photograph in the split {split!r}. See `split` in labels.csv."
        )
    return labels


def load_photograph(label: Label) -> tuple[Photograph, Reference]:
    try:
        photograph = read_photograph(label.image.read_bytes())
        return photograph, _load_reference(label, photograph)
    except OpticDiscError as error:
        raise OpticDiscError(f"{label.set_name}, {label.id}: {error}") from error


def _load_reference(label: Label, photograph: Photograph) -> Reference:
    if label.mask is None:
        return Reference(centre_xy_px=label.disc_xy_px, reported_cdr=label.cdr)
    mask = read_nerve_mask(label.mask.read_bytes())
    if (mask.width_px, mask.height_px) != (photograph.width_px, photograph.height_px):
        raise OpticDiscError("the mask is not the size of the photograph; save it at that size")
    return Reference.from_mask(mask, has_cup=label.has_cup_annotation, reported_cdr=label.cdr)
