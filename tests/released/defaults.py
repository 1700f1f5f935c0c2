"""The default of every key that a digest covers. A release keeps what this prints as its `defaults.json`."""

import json
import typing

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from stockade.spec.assurance import Assurance
from stockade.spec.digests import settings_of
from stockade.spec.plan.plan import Plan
from stockade.spec.plan.scope import Scope
from stockade.spec.policy.policy import Policy


def _models_in(annotation):
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)


def _plain(value):
    """A section is given by how it differs from its own defaults, which have lines of their own."""
    if isinstance(value, BaseModel):
        return settings_of(value)
    return [_plain(each) for each in value] if isinstance(value, tuple) else to_jsonable_python(value)


def _walk(model, prefix):
    for name, field in model.model_fields.items():
        if not field.is_required():
            yield f"{prefix}.{name}", _plain(field.get_default(call_default_factory=True))
        for inner in _models_in(field.annotation):
            if inner is not Policy:
                yield from _walk(inner, f"{prefix}.{name}")


def defaults():
    return dict(pair for model in (Policy, Plan, Assurance, Scope) for pair in _walk(model, model.__name__.lower()))


if __name__ == "__main__":
    print(json.dumps(defaults(), indent=1))
