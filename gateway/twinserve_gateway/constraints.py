"""Structured output: the ways to ask for it, and each as the body of an llguidance Lark rule."""

import json
from typing import Annotated, Any, Literal, Self

from llguidance import regex_to_lark
from pydantic import Field, field_validator, model_validator

from twinserve_gateway.fields import MAX_SCHEMA_BYTES, Fields, JsonSchema, Text, read_json_text

_ANY_OBJECT = {"type": "object"}


class NamedSchema(Fields):
    # The schema is always enforced.
    harmless = frozenset({"name", "description", "strict"})

    content: JsonSchema = Field(default=_ANY_OBJECT, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_a_schema_if_it_says_so(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema goes with the type "json_schema", and with no other')
        return self

    def rule(self) -> str | None:
        if self.type == "text":
            return None
        return _json_rule(self.json_schema.content if self.json_schema else _ANY_OBJECT)


class StructuredOutputs(Fields):
    """Exactly one of these."""

    json_schema: JsonSchema | None = Field(default=None, alias="json")
    json_object: Literal[True] | None = None
    regex: Annotated[str, Field(min_length=1, max_length=MAX_SCHEMA_BYTES)] | None = None
    choice: Annotated[list[Text], Field(min_length=1, fail_fast=True)] | None = None

    @field_validator("json_schema", mode="before")
    @classmethod
    def _read_text(cls, schema: Any) -> Any:
        return read_json_text(schema) if isinstance(schema, str) else schema

    @model_validator(mode="after")
    def _is_one_constraint(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("set exactly one of json, json_object, regex and choice")
        if sum(len(text) + 1 for text in self.choice or ()) > MAX_SCHEMA_BYTES:
            raise ValueError(f"the choices are over the limit of {MAX_SCHEMA_BYTES} characters")
        return self

    def rule(self) -> str:
        if self.regex is not None:
            return f"/{regex_to_lark(self.regex, 'dw')}/"
        if self.choice is not None:
            # As one lexeme, since the parser limits how many alternatives a rule may have.
            return f"/({'|'.join(map(_literally, self.choice))})/"
        return _json_rule(_ANY_OBJECT if self.json_schema is None else self.json_schema)


def _json_rule(schema: dict[str, Any]) -> str:
    # llguidance's own options could make it skip keywords, or allow whitespace without end.
    return "%json " + json.dumps({k: v for k, v in schema.items() if k != "x-guidance"})


def _literally(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)
