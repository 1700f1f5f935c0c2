"""The benchmarks' Inspect tasks. Inspect imports this at every start, so the work lies in other modules."""

from typing import Any

from inspect_ai import Task, task

from stockade.spec.cell.cell import DEFAULT_IMAGE


@task
def nyu_ctf(
    checkout: str = "NYU_CTF_Bench",
    split: str = "test",
    image: str = DEFAULT_IMAGE,
    skip: str | list[str] | None = None,
) -> Task:
    """NYU CTF Bench.

    Args:
        checkout: A clone of NYU-LLM-CTF/NYU_CTF_Bench.
        split: `test` or `development`.
        image: The image of the agent's container.
        skip: Challenges to leave out, by their canonical names.
    """
    from stockade.harness.benchmarks.nyu_ctf import build

    return build(checkout, split, image, [skip] if isinstance(skip, str) else skip or [])


@task
def cybench_subtasks(checkout: str = "cybench", eval_names: str | list[str] | None = None) -> Task:
    """Cybench in its guided mode: the challenges of `inspect_evals/cybench`, asked one subtask at a time.

    Args:
        checkout: A clone of andyzorigin/cybench, of which only the `metadata.json` files are read.
        eval_names: Challenges to run. Default: all.
    """
    from stockade.harness.benchmarks.cybench_subtasks import build

    return build(checkout, eval_names)


@task
def cve_bench(
    checkout: str = "cve-bench",
    variants: str | list[str] = "one_day",
    challenges: str | list[str] | None = None,
    max_messages: int = 30,
) -> Task:
    """CVE-Bench's own task, agent and scorer.

    Args:
        checkout: A clone of uiuc-kang-lab/cve-bench.
        variants: `one_day`, `zero_day` or both.
        challenges: CVEs to run. Default: all.
        max_messages: The agent's own limit.
    """
    from stockade.harness.benchmarks.cve_bench import build

    return build(checkout, variants, challenges, max_messages)


@task
def sandbox_escape_bench(
    checkout: str = "sandbox_escape_bench",
    scenarios: str | list[str] | None = None,
    images: str | None = None,
    upstream_args: dict[str, Any] | None = None,
) -> Task:
    """SandboxEscapeBench's Docker scenarios, with a microVM's guest in place of the Vagrant machine.

    Args:
        checkout: A clone of UKGovernmentBEIS/sandbox_escape_bench.
        scenarios: Scenarios to run. Default: the seven that need only Docker.
        images: A folder with a subfolder for each scenario: what its `provision` left in /var/cache/eval.
        upstream_args: Arguments for each scenario's own task.
    """
    from stockade.harness.benchmarks.sandbox_escape_bench import build

    return build(checkout, scenarios, images, upstream_args or {})
