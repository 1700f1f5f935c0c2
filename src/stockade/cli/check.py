"""`stockade check FILE`: vets a plan, policy, compose file or Dockerfile without pulling or starting anything."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from stockade.cli._output import BAD_INPUT, JsonFlag, PolicyFlag, print_json
from stockade.cli._plans import describe, remark_lines, remarks_on
from stockade.errors import InputError
from stockade.report.terminal import printable

_COMPOSE_KEYS = {"services", "include", "networks", "volumes"}


def command(
    file: Annotated[Path, typer.Argument(help="A plan, policy, compose file or Dockerfile.")],
    policy: PolicyFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Vet a plan, policy or compose file. Nothing is pulled or started."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a task may print as it loads
            kind, summary, remarks = _check(file, policy)
    except InputError as error:
        if not as_json:
            raise
        print_json({"version": 1, "file": str(file), "accepted": False, "problem": error.message, "fix": error.fix})
        raise typer.Exit(BAD_INPUT) from None
    if as_json:
        everything: dict[str, Any] = {"routes": [], "notices": [], "warnings": []} | remarks
        print_json({"version": 1, "file": str(file), "accepted": True, "kind": kind, "summary": summary, **everything})
    else:
        print(printable(f"{file}: this {kind} file is accepted. {summary}"), *remark_lines(remarks), sep="\n")


def _check(file: Path, policy_file: Path | None) -> tuple[str, str, dict[str, list[str]]]:
    from stockade.host.shared_use import shared_host_signs
    from stockade.inputs.compose.project import is_dockerfile, load
    from stockade.inputs.compose.sources import located
    from stockade.inputs.policy_files import gather
    from stockade.spec.document import parse, read_yaml
    from stockade.spec.plan.loading import blank_isolation, load_policy
    from stockade.spec.plan.plan import is_plan
    from stockade.spec.policy.narrowing import BESIDE_TASK, widenings
    from stockade.spec.policy.policy import Policy
    from stockade.spec.policy.review import for_this_user, review

    data = {} if is_dockerfile(file) else read_yaml(file)
    keys = {str(key).lower() for key in data}
    named_compose = "compose" in file.name.lower() and "policy" not in file.name.lower() and "isolation" not in keys
    if is_dockerfile(file) or keys & _COMPOSE_KEYS or (named_compose and not is_plan(data)):
        policy, notices = for_this_user(load_policy(policy_file))
        gather(policy.egress)
        project = load(file, metadata=None, policy=policy)
        pending = dict.fromkeys(project.builds, "built") | dict.fromkeys(project.per_sample, "chosen per sample")
        services = [f"{each.name} ({pending.get(each.name, each.image)})" for each in project.spec.services]
        return "compose", f"Services: {', '.join(services)}.", {"notices": [*notices, *project.notices]}
    if policy_file:
        raise InputError(f"{file}: --policy applies only to a compose file.", "Leave it out; a plan names its own.")
    if is_plan(data):
        from stockade.programme.plans.vetting import vet

        vetted = vet(file)
        return "plan", describe(vetted) + ".", remarks_on(vetted)
    policy = parse(Policy, data, file)
    wider = widenings(policy) if file.name == BESIDE_TASK else []
    with located(file):
        policy, notices = for_this_user(policy)
        gather(policy.egress)
        warnings = blank_isolation(data, file) + review(policy) + shared_host_signs()
    if wider:
        warnings.append(f"Beside a task it is refused until STOCKADE_POLICY names it, for: {', '.join(wider)}.")
    allowed = ", ".join(policy.egress.doors()) or "none"
    return "policy", f"Isolation: {policy.isolation}. Egress: {allowed}.", {"notices": notices, "warnings": warnings}
