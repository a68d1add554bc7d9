"""The OpenAPI description of the routes, and the page that displays it."""

from typing import Any

from pydantic.json_schema import models_json_schema

from cuvee.server.schemas import RequestBody
from cuvee.version import __version__

DOCUMENTATION_PAGE = """<!DOCTYPE html>
<title>cuvee</title>
<link rel="stylesheet" href="https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui.css">
<div id="swagger-ui"></div>
<script src="https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: "#swagger-ui"})</script>
"""
_RESPONSES = {
    "200": {
        "description": "The method's result, as a list of rows.",
        "content": {"application/json": {"schema": {"type": "array", "items": {"type": "object"}}}},
    },
    "422": {"description": "A field is missing, unknown, invalid or above its limit."},
}


def build_openapi_document(body_classes: dict[str, type[RequestBody]], has_token: bool) -> dict[str, Any]:
    """Return the OpenAPI document of a model whose methods have the request bodies `body_classes`."""
    references, definitions = models_json_schema(
        [(body_class, "validation") for body_class in body_classes.values()],
        ref_template="#/components/schemas/{model}",
    )
    security: list[dict[str, list[str]]] = [{"bearer": []}] if has_token else []
    paths: dict[str, Any] = {}
    for name, body_class in body_classes.items():
        content = {"application/json": {"schema": references[body_class, "validation"]}}
        operation = {"operationId": name, "summary": body_class.__doc__, "security": security}
        paths[f"/{name}"] = {
            "post": operation | {"requestBody": {"required": True, "content": content}, "responses": _RESPONSES}
        }
    paths["/health"] = {"get": {"responses": {"200": {"description": "The time at which the model was written."}}}}
    paths["/metrics"] = {"get": {"security": security, "responses": {"200": {"description": "Prometheus metrics."}}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "cuvee", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }
