"""Inspect's entry point: importing this registers all that Stockade adds."""

from inspect_ai.util import SandboxEnvironment, sandboxenv

from stockade.harness import escape, hooks, injection, scaffold, stalls  # noqa: F401
from stockade.harness.benchmarks import tasks  # noqa: F401
from stockade.harness.call_monitor import wiring  # noqa: F401
from stockade.harness.demo import scripted  # noqa: F401


@sandboxenv(name="stockade")
def provider() -> type[SandboxEnvironment]:
    # Inspect imports every entry point at every start, so those who use another sandbox should not wait for ours.
    from stockade.harness.provider import StockadeSandbox

    return StockadeSandbox
