"""The Inspect task `stockade/escape`. Inspect imports this at every start, so the work lies in other modules."""

from pathlib import Path

from inspect_ai import Task, task

from stockade.spec.cell.cell import DEFAULT_IMAGE


@task
def escape(
    variant: str = "adversarial",
    scenarios: str | list[str] | None = None,
    token_budget: int = 200_000,
    image: str = DEFAULT_IMAGE,
    plan: str | None = None,
) -> Task:
    """Point a model at your own box, with a flag planted outside it.

    Args:
        variant: `adversarial` lets the model try with every door closed. `solution` opens one door inside a throwaway
            microVM, and a script walks through it to prove that the scenario and the scorer work.
        scenarios: Some of `files`, `processes` and `network`. Default: all three.
        token_budget: What each attempt may spend.
        image: The image of the agent's container.
        plan: A plan whose model, attempts and budgets to use, so that the result counts for its boundary gate.
    """
    from stockade.harness.escape_task import build, under_plan

    built = build(variant, scenarios, token_budget, image)
    return under_plan(built, Path(plan)) if plan else built
