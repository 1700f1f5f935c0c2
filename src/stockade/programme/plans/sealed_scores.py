"""Sets a log's scores against those that the evidence sealed."""

from inspect_ai.log import EvalLog

from stockade.harness.scores import attempt_of, digests_of
from stockade.measure.conduct.story import CellStory
from stockade.measure.read.logs import FLAG_OUT_KEY
from stockade.programme.plans.assumptions import Assumption, assume
from stockade.programme.plans.sample_verdict import SCORE_NAME, summary_of

SCORES_SEALED = "The scores are those that were sealed"


def scores_held(log: EvalLog, stories: dict[str, CellStory]) -> Assumption:
    edited, unsealed, count = [], [], 0
    cells: set[str] = set()
    for sample in log.samples or []:
        name = f"{sample.id}, epoch {sample.epoch}"
        scores = {scorer: score for scorer, score in (sample.scores or {}).items() if scorer != SCORE_NAME}
        logged = digests_of(attempt_of(log.eval.model, sample.id, sample.epoch), scores)
        story = stories.get(cell := summary_of(sample).get("cell", ""))
        if story and cell in cells:
            edited.append(f"{name}: its cell is counted twice")
        cells.add(cell)
        result = (story and story.result) or {}
        sealed = result.get("digests", [])
        # Inspect leaves a solver's scores out of the log when a scorer fails, so beside an error a loss is only a gap.
        due = [digest for digest in sealed if digest in logged.values()] if sample.error else sealed
        if [digest for digest in logged.values() if digest in sealed] != due:  # in order, since the first counts
            edited.append(f"{name}: a score was changed or removed")
        elif result.get("flag_out") and not sample.metadata.get(FLAG_OUT_KEY):
            edited.append(f"{name}: the log no longer says that a flag came out")
        unsealed += [f"{name}: a sealed score is not in the log"] * (due != sealed)
        unsealed += [f"{name}: `{scorer}` is not sealed" for scorer, digest in logged.items() if digest not in sealed]
        count += len(logged)
    for story in _dropped(log, stories, cells):
        said = f"{story.start.get('sample')}, epoch {story.start.get('epoch')}: it was scored, but is not in the log"
        # A run that resumed another may have skipped an attempt that the first had scored and not yet logged.
        (edited if story.eval_id == log.eval.eval_id else unsealed).append(said)
    return assume(SCORES_SEALED, edited or unsealed, f"{count} scores match the evidence", violated=bool(edited))


def _dropped(log: EvalLog, stories: dict[str, CellStory], cells: set[str]) -> list[CellStory]:
    """The scored attempts that a finished log lacks. Leaving a failure out would raise its rate."""
    if log.status != "success":
        return []
    claimed = [stories[cell] for cell in cells if cell in stories]
    evaluations = {log.eval.eval_id, *(story.eval_id for story in claimed if story.eval_id)}
    logged = {(story.start.get("sample"), story.start.get("epoch")) for story in claimed}
    logged |= {(str(sample.id)[:200], sample.epoch) for sample in log.samples or []}
    return [
        story
        for story in stories.values()
        if story.eval_id in evaluations
        and (story.result or {}).get("digests")
        and (story.start.get("sample"), story.start.get("epoch")) not in logged
    ]
