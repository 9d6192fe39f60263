"""A policy: the cascade's order and thresholds, the review rule, and the limits for flags."""

import hashlib
import json
import tomllib
from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from opticdisc.shared.decision.calibration import CONSENSUS, GraderCalibration
from opticdisc.shared.decision.policy_table import Method, PolicyTable, UnitInterval
from opticdisc.shared.decision.uncertainty_model import UncertaintyModel
from opticdisc.shared.errors import OpticDiscError, describe_read_error
from opticdisc.shared.paths import is_file, path_exists

SHIPPED_POLICIES = ("default", "paper")
BANDS = ("very low", "low", "medium", "high", "very high")
MAX_POLICY_BYTES = 64 * 1024


class PolicyError(OpticDiscError):
    """A policy that cannot be used."""


def _parse_threshold(value: Any) -> float | str:
    text = " ".join(str(value).lower().replace("_", " ").replace("-", " ").split())
    if text in BANDS:
        return text
    try:
        if 0 <= (number := float(str(value))) <= 1:
            return number
    except ValueError:
        pass
    raise ValueError(f"{value!r} is neither a number from 0 to 1 nor a band ({', '.join(BANDS)})")


def _validate_ascending(values: tuple[float, ...]) -> tuple[float, ...]:
    if list(values) != sorted(values):
        raise ValueError("the numbers must rise from left to right")
    return values


class ReviewLimits(PolicyTable):
    """A photograph needs review if it violates any of these limits."""

    max_disc_risk: UnitInterval
    max_cup_risk: UnitInterval
    min_quality: UnitInterval
    cdr_range: Annotated[tuple[UnitInterval, UnitInterval], AfterValidator(_validate_ascending)]


class FlagLimits(PolicyTable):
    """The limits at which a patient is referred. All are on the scale of the grader calibration."""

    cdr_limit: UnitInterval
    # On the excess over the other eye's CDR.
    asymmetry_limit: UnitInterval
    # An eye is borderline this far below each of the two limits.
    cdr_band: UnitInterval = 0.07
    asymmetry_band: UnitInterval = 0.02
    # A CDR that differs by more than this from the earlier visit counts as changed.
    change_limit: UnitInterval = 0.07
    # A sign refers only if it lies this far beyond its limit; otherwise it is for review.
    min_margin: UnitInterval = 0.0

    def convert_limits(self, convert_cdr: Callable[[float], float], slope: float) -> FlagLimits:
        """Return the equivalent limits under a linear conversion of CDRs with this `slope`."""
        differences = self.model_dump(exclude={"cdr_limit"})
        scaled_limits = {
            name: round(min(1.0, limit * slope), 5) for name, limit in differences.items()
        }
        return FlagLimits(cdr_limit=convert_cdr(self.cdr_limit), **scaled_limits)


_Days = Annotated[int, Field(ge=0, le=36_500)]


class FollowUp(PolicyTable):
    """Intervals in days."""

    # To send an open referral, or to review or photograph a patient again.
    action_days: _Days = 14
    # From sending a referral to its outcome.
    outcome_days: _Days = 90
    # From a routine visit to the next.
    recall_days: _Days = 365
    # Eyes that are photographed at most this far apart are compared for asymmetry.
    pairing_days: _Days = 30


class Policy(PolicyTable):
    # The name is not in the file, or an edited copy of `default` would still be called that.
    name: str = Field(exclude=True)
    order: tuple[Method, ...] = Field(min_length=1)
    fallback: Method
    thresholds: dict[Method, Annotated[float | str, BeforeValidator(_parse_threshold)]]
    review: ReviewLimits
    flags: FlagLimits
    follow_up: FollowUp = FollowUp()
    habit: GraderCalibration = CONSENSUS
    # Where each method's low, medium, high and very high bands begin.
    bands: dict[
        Method,
        Annotated[
            tuple[UnitInterval, UnitInterval, UnitInterval, UnitInterval],
            AfterValidator(_validate_ascending),
        ],
    ]
    trust: UncertaintyModel
    # Short hashes of the files that `tune` learned from, space-separated. No decision uses them.
    learned_from: str = ""

    @model_validator(mode="after")
    def _check_cascade(self) -> Self:
        if len(set(self.order)) < len(self.order):
            raise ValueError("order: a method is named twice")
        for method in self.order:
            if method not in self.thresholds:
                raise ValueError(f"thresholds: {method} is in the order, so give it a threshold")
            if isinstance(self.thresholds[method], str) and method not in self.bands:
                raise ValueError(f"thresholds.{method}: it has no bands, so give a number")
        return self

    def get_threshold(self, method: str) -> float:
        """Return the minimum confidence at which the cascade accepts this method."""
        value = self.thresholds[method]
        return (0.0, *self.bands[method])[BANDS.index(value)] if isinstance(value, str) else value

    def get_band(self, method: str, confidence: float) -> str:
        return BANDS[sum(confidence >= edge for edge in self.bands.get(method, ()))]

    @property
    def version(self) -> str:
        """A hash of the values alone, so that no comment or layout changes it."""
        values = self.model_dump(exclude={"learned_from"})
        # These keys count only if they are set, so that a policy without them keeps its version.
        if self.follow_up == FollowUp():
            del values["follow_up"]
        if not self.flags.min_margin:
            del values["flags"]["min_margin"]
        content = json.dumps(values, sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:8]

    def replace_thresholds(self, thresholds: Mapping[str, float | str]) -> Policy:
        """Return this policy with `thresholds` overridden, and appended to its name."""
        changes = _normalise_keys(thresholds, "--threshold")
        table = _merge_tables(self.model_dump(), {"thresholds": changes})
        new_policy = _validate_policy(table, self.name, "--threshold")
        if unused_methods := [method for method in changes if method not in self.order]:
            raise PolicyError(
                f"--threshold: {unused_methods[0]} is not in the order of {self.name} "
                f"({', '.join(self.order)}), so its threshold would change nothing."
            )
        if new_policy == self:
            return self
        kept_parts = [
            part for part in self.name.split("+") if part.partition("=")[0] not in changes
        ]
        added_parts = [f"{method}={new_policy.thresholds[method]}" for method in changes]
        return new_policy.model_copy(update={"name": "+".join(kept_parts + added_parts)})

    def replace_cdr_limit(self, cdr_limit: float) -> Policy:
        """Return this policy with `cdr_limit` overridden, and appended to its name."""
        return self._replace_flag_limit("cdr_limit", cdr_limit, "--cdr-limit")

    def replace_min_margin(self, min_margin: float) -> Policy:
        return self._replace_flag_limit("min_margin", min_margin, "--capacity")

    def _replace_flag_limit(self, key: str, value: float, source: str) -> Policy:
        if value == getattr(self.flags, key):
            return self
        kept_parts = [part for part in self.name.split("+") if part.partition("=")[0] != key]
        table = _merge_tables(self.model_dump(), {"flags": {key: value}})
        return _validate_policy(table, "+".join([*kept_parts, f"{key}={value:g}"]), source)

    def to_toml(self) -> str:
        # Imported here for the start-up time of the commands that print no policy.
        import tomlkit

        parts = []
        table = self.model_dump(mode="json", exclude={"learned_from"})
        # In TOML, a top-level key must precede the first table.
        preamble = {"learned_from": self.learned_from} if self.learned_from else {}
        for key, value in (preamble | table).items():
            parts += [f"\n# {_COMMENTS[key]}\n"] if key in _COMMENTS else []
            parts.append(tomlkit.dumps({key: value}))
        return "".join(parts).lstrip()


_COMMENTS = {
    "learned_from": "Hashes of the photographs that `tune` learned from, so `evaluate` can warn.",
    "order": "The first of these whose confidence reaches its threshold wins, else `fallback`.",
    "thresholds": f"A number from 0 to 1, or a band: {', '.join(BANDS)}.",
    "review": "A person looks at what is above either risk, below this quality or out of range.",
    "flags": "A patient is referred at a limit. An eye is borderline within a band below one.",
    "follow_up": "In days: when a patient is overdue, and how far apart two eyes are compared.",
    "habit": "How your graders draw; `opticdisc tune` learns it. As shipped, it changes nothing.",
    "bands": "Where each method's low, medium, high and very high bands begin.",
    "trust": "Learned by `opticdisc train` or `tune`. Leave it out to use that of `default`.",
}


def _normalise_keys(table: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return `table` with its keys in lower snake case."""
    normalised: dict[str, Any] = {}
    for key, value in table.items():
        normalised_key = key.strip().lower().replace("-", "_")
        if normalised_key in normalised:
            raise PolicyError(f"{source}: {key!r} is given twice; remove one.")
        normalised[normalised_key] = (
            _normalise_keys(value, source) if isinstance(value, dict) else value
        )
    return normalised


def _merge_tables(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `changes` into each subtable. `trust` is one fitted model, so it is replaced whole."""
    merged = dict(base)
    for key, value in changes.items():
        is_mergeable = (
            key != "trust" and isinstance(value, dict) and isinstance(base.get(key), dict)
        )
        merged[key] = {**base[key], **value} if is_mergeable else value
    return merged


def _validate_policy(table: Mapping[str, Any], name: str, source: str) -> Policy:
    try:
        policy = Policy.model_validate({**table, "name": name})
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(str(part) for part in detail["loc"] if part != "[key]")
        cause = detail["msg"].removeprefix("Value error, ")
        raise PolicyError(": ".join(filter(None, [source, location, cause]))) from None
    # Thresholds of methods outside the order do nothing, and would make equal policies differ.
    used_thresholds = {method: policy.thresholds[method] for method in policy.order}
    return policy.model_copy(update={"thresholds": used_thresholds})


@cache
def _load_shipped_table(name: str) -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "policies" / f"{name}.toml").read_text("utf-8"))


def parse_policy(text: str, name: str = "custom") -> Policy:
    """Parse a policy. Omitted keys are taken from `default`."""
    source = f"policy {name}"
    try:
        table = _normalise_keys(tomllib.loads(text), source)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PolicyError(f"{source}: this is not valid TOML: {error}") from None
    if not table:
        raise PolicyError(f"{source} is empty; start from `opticdisc policy show default`.")
    return _validate_policy(_merge_tables(_load_shipped_table("default"), table), name, source)


def load_policy(name_or_path: str | Path = "default", models_dir: Path | None = None) -> Policy:
    """Return a policy by its name, or the user's own from a file.

    Thresholds belong to the models that they were learned for, so a clinic's models directory
    has its own `default` and `paper`.
    """
    try:
        return _read_policy(name_or_path, models_dir)
    except OSError as error:
        raise PolicyError(describe_read_error("The policy", error)) from None


def _read_policy(name_or_path: str | Path, models_dir: Path | None) -> Policy:
    path = Path(name_or_path)
    if (name := str(name_or_path).lower()) in SHIPPED_POLICIES:
        if models_dir is None or not path_exists(models_dir / f"{name}.toml"):
            return _validate_policy(_load_shipped_table(name), name, f"policy {name}")
        path = models_dir / f"{name}.toml"
    if not is_file(path):
        raise PolicyError(
            f"There is no policy {str(name_or_path)!r}. "
            f"Give {', '.join(SHIPPED_POLICIES)} or the path of a TOML file."
        )
    if path.stat().st_size > MAX_POLICY_BYTES:
        raise PolicyError(f"{path.name} is over {MAX_POLICY_BYTES} bytes, so it is not a policy.")
    try:
        return parse_policy(path.read_text("utf-8-sig"), path.name)
    except UnicodeDecodeError:
        raise PolicyError(f"{path.name} is not UTF-8 text; save it as UTF-8.") from None
