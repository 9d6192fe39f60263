"""The base class and field types of a policy file's tables."""

import difflib
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from opticdisc.shared.domain.method_names import METHODS


def _parse_method(name: Any) -> str:
    method = str(name).strip().lower()
    if method not in METHODS:
        raise ValueError(f"unknown method {name!r}; use one of {', '.join(METHODS)}")
    return method


Method = Annotated[str, BeforeValidator(_parse_method)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]


class PolicyTable(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(key, cls.model_fields, n=1, cutoff=0)[0]
                raise ValueError(f"unknown key {key!r}; did you mean {nearest!r}?")
        return table
