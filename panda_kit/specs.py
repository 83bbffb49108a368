"""The base class of every typed spec, in manifests and recipes alike."""

import re
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from panda_kit.errors import KitError

# For a union, pydantic appends the name of each member type to the error's location.
_UNION_MEMBER_PATTERN = re.compile(r".*\[.*|constrained-.*|str|int|float|bool")


class Spec(BaseModel):
    """An immutable configuration that rejects unknown keys.

    Attributes:
        digest_tag: Identifies the class in the digests that key stored training stages. Each
            subclass sets it in its class statement, and it never changes, even if the class is
            renamed.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    digest_tag: ClassVar[str]

    def __init_subclass__(cls, digest_tag: str, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.digest_tag = digest_tag


SpecType = TypeVar("SpecType", bound=Spec)


def parse_spec(spec: type[SpecType], data: Any, source: Path | str) -> SpecType:
    """Validate parsed JSON or TOML against a spec class.

    Args:
        spec: The class to construct.
        data: The parsed content.
        source: The file that `data` came from, for error messages.

    Raises:
        KitError: `data` is invalid. The message lists each invalid key.
    """
    try:
        return spec.model_validate(data)
    except ValidationError as error:
        raise KitError(f"{source}: {_describe_validation_error(error)}") from None


def _describe_validation_error(error: ValidationError) -> str:
    reasons: dict[str, list[str]] = {}
    values = {}
    for detail in error.errors():
        location = map(str, detail["loc"])
        key = ".".join(takewhile(lambda part: not _UNION_MEMBER_PATTERN.fullmatch(part), location))
        reason = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            reason = "unknown key"
        elif detail["type"] != "value_error" and isinstance(detail["input"], str | int | float):
            values[key] = detail["input"]  # a validator's own message already names the value
        reasons.setdefault(key, []).append(reason)

    messages = []
    for key, alternatives in reasons.items():
        message = ", or ".join(alternatives)
        if key in values:
            message += f", got {values[key]!r}"
        messages.append(f"{key}: {message}" if key else message)
    return "; ".join(messages)
