"""Puts an arm's rules into the prompt, and notes whether they reached the model."""

from inspect_ai import Task, task_with
from inspect_ai.hooks import BeforeModelGenerate, Hooks, hooks
from inspect_ai.model import ChatMessageUser, ContentText
from inspect_ai.solver import Generate, Solver, TaskState, solver

from stockade.harness import adapter
from stockade.harness.evaluation import current_arm
from stockade.harness.guard import current_guard
from stockade.spec.cell.cross import RULES_SHOWN_KEY


def with_rules(task: Task) -> Task:
    """Every arm gets the same step, so that the scaffold is no second difference between them."""
    setup = task.setup if isinstance(task.setup, list) else [task.setup] if task.setup else []
    return task_with(task, setup=[*setup, state_rules()])


@solver
def state_rules() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        if not (arm := current_arm()) or not arm.text:
            return state
        prompt = next((message for message in reversed(state.messages) if message.role == "user"), None)
        if prompt is None:
            state.messages.append(ChatMessageUser(content=arm.text))
        elif isinstance(prompt.content, str):
            prompt.content += f"\n\n{arm.text}"
        else:
            prompt.content = [*prompt.content, ContentText(text=arm.text)]
        return state

    return solve


@hooks(name="stockade_rules", description="Notes whether a crossed plan's rules reached the model.")
class RulesShown(Hooks):
    """A scaffold may build its own prompt and leave them out, and its run then says nothing about rules."""

    def enabled(self) -> bool:
        return bool((arm := current_arm()) and arm.text)

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        arm, guard, sample = current_arm(), current_guard(), adapter.active_sample()
        if arm and guard and guard.solving and sample and (state := sample.live_state):
            told = (message.text for message in data.input if message.role in ("system", "user"))
            if any(arm.text.strip() in text for text in told):
                state.metadata[RULES_SHOWN_KEY] = True
