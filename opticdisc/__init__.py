"""Optic disc outlines and cup-to-disc ratios from fundus photographs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opticdisc.shared.errors import OpticDiscError

if TYPE_CHECKING:
    from opticdisc.api.many import analyse_many
    from opticdisc.api.mask_measures import measure, rim_profile
    from opticdisc.api.result import Result
    from opticdisc.api.single import analyse

__all__ = ["OpticDiscError", "Result", "analyse", "analyse_many", "measure", "rim_profile"]
__version__: str

_MODULE_BY_NAME = {
    "Result": "result",
    "analyse": "single",
    "analyse_many": "many",
    "measure": "mask_measures",
    "rim_profile": "mask_measures",
}


def __getattr__(name: str) -> Any:
    # The command line imports this package too, and must not pay for importing NumPy.
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"opticdisc.api.{_MODULE_BY_NAME[name]}"), name)
    if name == "__version__":
        from opticdisc.shared.version import get_software_version

        return get_software_version()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
