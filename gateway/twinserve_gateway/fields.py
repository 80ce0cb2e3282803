"""How every part of a request is read and checked."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from twinserve_gateway.errors import InvalidRequestError

MAX_SCHEMA_BYTES = 256 << 10
MAX_JSON_DEPTH = 100
_TOO_DEEP = f"holds JSON that is nested more than {MAX_JSON_DEPTH} deep"


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate, which is not valid Unicode") from None
    return text


def read_json_text(text: str) -> Any:
    """For a field that holds JSON in a string. Raises ValueError."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _write_json(value)
    return value


def _write_json(value: Any) -> str:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = (each for each in level if isinstance(each, dict | list))
        level = [x for each in containers for x in (each.values() if type(each) is dict else each)]
        if not level:
            return require_unicode(json.dumps(value, ensure_ascii=False, allow_nan=False))
    raise ValueError(_TOO_DEEP)


def _check_schema(schema: dict[str, Any]) -> dict[str, Any]:
    if len(_write_json(schema).encode()) > MAX_SCHEMA_BYTES:
        raise ValueError(f"is over the limit of {MAX_SCHEMA_BYTES >> 10} KiB")
    return schema


Text = Annotated[str, AfterValidator(require_unicode)]
JsonSchema = Annotated[dict[str, Any], AfterValidator(_check_schema)]


class Fields(BaseModel):
    """A null is the same as an absent field, and an unknown field is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    # Fields that cannot change the output.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # Features that are not built, each with the values that ask for nothing.
    neutral_values: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            problem = "is not supported"
        elif first["type"] == "model_type":
            problem = "must be an object"
        raise InvalidRequestError("".join(steps).removeprefix(".") or "body", problem)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None
            and name not in cls.harmless
            and value not in cls.neutral_values.get(name, ())
        }
