"""Inspect's hooks: they report tokens and tool calls to the warden, and hold the model while a cell is frozen."""

from inspect_ai.hooks import BeforeModelGenerate, Hooks, ModelUsageData, SampleScoring, hooks

from stockade.harness.guard import GUARDS, counted, current_guard


@hooks(name="stockade", description="Reports a sample's tokens and tool calls to Stockade's warden.")
class StockadeHooks(Hooks):
    def enabled(self) -> bool:
        # Inspect asks each time, so an evaluation on another sandbox pays nothing and is told nothing.
        return bool(GUARDS)

    def needs_full_sample(self) -> bool:
        return False

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        if (guard := current_guard()) and guard.solving:
            await guard.before_model()

    async def on_model_usage(self, data: ModelUsageData) -> None:
        if (guard := current_guard()) and guard.solving and counted():
            guard.tokens += data.usage.total_tokens
            await guard.report()

    async def on_sample_scoring(self, data: SampleScoring) -> None:
        if guard := GUARDS.get(data.sample_id):
            await guard.before_scoring()
