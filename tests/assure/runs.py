"""Running assurance from a test."""

import asyncio
import json

import tests.assure.bubble  # noqa: F401
from stockade.assure.cells import CellTarget
from stockade.assure.providers import ProviderTarget
from stockade.assure.suite import assure
from stockade.harness.adapter import find_provider
from stockade.spec.assurance import Assurance
from stockade.spec.policy.policy import Policy


def run(target, protected, *categories, threat_model=None, host_network=None, source=None, **specification):
    threats = {"protected_directories": [str(protected)], **(threat_model or {})}
    stated = {"threat_model": threats, "workloads": [], **({"categories": categories} if categories else {})}
    work = assure(Assurance.model_validate(stated | specification), target, host_network=host_network, source=source)
    return asyncio.run(work)


def bubble(*options, **settings):
    return ProviderTarget(
        "bubble", find_provider("bubble"), json.dumps({"options": list(map(str, options)), **settings})
    )


def cells(isolation, cell=None, **policy):
    return CellTarget(Policy.model_validate({"isolation": isolation, **policy}), cell)


def having(result, verdict):
    return {probe.id for probe in result.having(verdict)}


def account(result):
    return "\n".join(f"{p.id} {p.verdict}: {p.observed}" for p in result.probes if p.verdict in ("breached", "gap"))
