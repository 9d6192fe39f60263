"""Finding, loading and running the trained models."""

import hashlib
import importlib
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from opticdisc.shared.domain.records import Contour, Crop, Segmentation
from opticdisc.shared.errors import OpticDiscError
from opticdisc.shared.paths import is_directory, path_exists

SHIPPED_MODELS_DIR = Path(__file__).parent / "weights"


class ModelError(OpticDiscError):
    """A model that is missing or damaged."""


def import_model_module(name: str) -> ModuleType:
    """Return a method's module (or the locator's): `MODEL_FILE`, `load`, `segment` and `fit`."""
    package = "prepare" if name == "locator" else "methods"
    return importlib.import_module(f"opticdisc.workers.{package}.{name}")


def get_model_path(name: str, models_dir: Path | None = None) -> Path:
    """Return the model's file in `models_dir` if it exists there, else the shipped one."""
    if models_dir and not is_directory(models_dir):
        raise ModelError(
            "The folder of models does not exist. Set OPTICDISC_MODELS_DIR to a folder that "
            "`opticdisc train` wrote, or unset it."
        )
    file_name = import_model_module(name).MODEL_FILE
    if models_dir and path_exists(models_dir / file_name):
        return models_dir / file_name
    return SHIPPED_MODELS_DIR / file_name


def read_version_from_disk(name: str, models_dir: Path | None = None) -> str:
    """Return the version that the model would have, without loading it."""
    return _compute_version(name, get_model_path(name, models_dir))


def _compute_version(name: str, path: Path) -> str:
    return f"{name}-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}"


@cache
def _load_with_version(name: str, models_dir: Path | None) -> tuple[Any, str]:
    """Cache both together, so that a file replaced later cannot change a loaded model's version."""
    path = get_model_path(name, models_dir)
    try:
        version = _compute_version(name, path)
        return import_model_module(name).load(path), version
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        raise ModelError(
            f"The model {path.name} cannot be read ({type(error).__name__}). "
            "Make it again with `opticdisc train`, or reinstall opticdisc."
        ) from error


def load_model(name: str, models_dir: Path | None = None) -> Any:
    """Return the model, loaded once per process. Call it only after a fork."""
    return _load_with_version(name, models_dir)[0]


def get_model_version(name: str, models_dir: Path | None = None) -> str:
    return _load_with_version(name, models_dir)[1]


def clear_model_cache() -> None:
    """Clear the cache, so that models are loaded again on next use, as after training."""
    _load_with_version.cache_clear()


def run_method(name: str, crop: Crop, models_dir: Path | None = None) -> Segmentation | None:
    """Return the method's segmentation in photograph pixels, rounded to float32 as it is stored."""
    segmentation = import_model_module(name).segment(crop.rgb, load_model(name, models_dir))
    if segmentation is None:
        return None

    def to_photograph(contour: Contour) -> Contour:
        return crop.transform.to_photograph(contour).astype(np.float32)

    return replace(
        segmentation,
        disc=to_photograph(segmentation.disc),
        cup=None if segmentation.cup is None else to_photograph(segmentation.cup),
        confidence=float(np.float32(segmentation.confidence)),
    )
