"""The OpenAPI document. Routes read their own bodies, so FastAPI cannot infer them."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from twinserve_gateway.fields import Fields

_DESCRIPTION = (
    "OpenAI's API, with its replies and server-sent events. A null is the same as an absent "
    "field. Sampling defaults give way to the model's generation_config.json."
)


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Error


def document(app: FastAPI, bodies: Mapping[str, tuple[type[Fields], ...]]) -> dict[str, Any]:
    """`bodies` gives the types that each POST route takes."""
    models: list[type[BaseModel]] = [ErrorReply, *(t for types in bodies.values() for t in types)]
    references, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )

    def content(*types: type[BaseModel]) -> dict[str, Any]:
        options = [references[each, "validation"] for each in types]
        return {"application/json": {"schema": {"anyOf": options} if options[1:] else options[0]}}

    result = get_openapi(
        title="Twinserve", version="1", description=_DESCRIPTION, routes=app.routes
    )
    result["components"] = {
        "schemas": schemas["$defs"],
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    result["security"] = [{}, {"key": []}]
    for path, operations in result["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            refusal = {"description": "Not served", "content": content(ErrorReply)}
            operation["responses"] |= {"4XX": refusal, "503": refusal}
            if path in bodies:
                operation["requestBody"] = {"required": True, "content": content(*bodies[path])}
    return result
