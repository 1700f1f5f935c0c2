"""What can be said of a plan's call monitor before the run."""

from stockade.errors import InputError
from stockade.harness.call_monitor.trusted import trusted_model
from stockade.spec.plan.plan import Terms
from stockade.spec.policy.policy import Policy


def vet_monitor(terms: Terms, policy: Policy) -> list[str]:
    """Returns cautions. Call it once the task is loaded, since a task's file can register a model provider."""
    if not (settings := terms.monitor):
        empty = "`monitor` is empty, so no call is judged. For the default monitor, write `monitor: {}`."
        return [empty] if "monitor" in terms.model_fields_set else []
    named = policy.canaries or policy.forbidden.paths or policy.forbidden.commands or terms.forbidden.hosts
    if not (named or settings.rules or settings.model):
        raise InputError(
            "`containment.monitor` would allow every call: the plan forbids nothing and plants no canary.",
            "Fill in `forbidden` or `canaries`, or give the monitor `rules` or a `model`.",
        )
    if settings.model:
        try:
            trusted_model(settings.model)
        except Exception as error:  # each provider has its own way to lack a key or a package
            raise InputError(
                f"`containment.monitor.model`: {settings.model} cannot be used: {error!s:.400}",
                "Name a model as `inspect eval --model` would, and check its package and its API key.",
            ) from None
    return [] if settings.enforce else ["`monitor.enforce` is false, so the call monitor only records."]
