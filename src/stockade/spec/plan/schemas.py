"""JSON Schemas of plans and policies, for editors. `stockade check` has the last word."""

from typing import Any

from stockade.spec.plan.plan import Plan
from stockade.spec.policy.policy import Policy

_TEXT = {"type": "string"}


def json_schema(kind: str) -> dict[str, Any]:
    schema = {"plan": Plan, "policy": Policy}[kind].model_json_schema()  # type: ignore[attr-defined]
    parts = schema["$defs"]
    policy = parts.get("Policy", schema)["properties"]
    # The short forms, which validators expand before the models see them.
    for name in ("Allowed", "Mirror"):
        parts[name] = {"anyOf": [parts[name], _TEXT]}
    parts["Sink"] = {"anyOf": [parts["Sink"], {"type": "boolean"}]}
    policy["canaries"] = {"anyOf": [policy["canaries"], _TEXT]}
    if kind == "plan":
        schema["required"].remove("name")
        for part, key in (("Containment", "policy"), ("Evaluation", "samples")):
            stated = parts[part]["properties"][key]
            parts[part]["properties"][key] = {"description": stated.pop("description"), "anyOf": [stated, _TEXT]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
