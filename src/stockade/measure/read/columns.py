"""Decides which column of a table holds what, and asks where two could be meant."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from stockade.errors import InputError
from stockade.measure.read.reading import ColumnsError
from stockade.measure.read.table_values import Column

# For each field, the names that it goes by. Those after a bar are taken only if none before it is there.
COLUMNS = {
    "task": "task_id sample_id task challenge env_id instance_id problem_id challenge_name task_name | sample id",
    "model": "model model_name model_id | agent | alias",
    "benchmark": "benchmark | task_family task_source dataset suite family eval",
    "score": "score_binarized | solved success passed correct resolved score result",
    "tokens": "total_tokens tokens tokens_used token_count tokens_count tokens_total total_token_count",
    "input_tokens": "input_tokens prompt_tokens tokens_in prompt_token_count",
    "output_tokens": "output_tokens completion_tokens tokens_out candidates_token_count",
    "thinking_tokens": "thoughts_token_count",
    "cache_beside_input": "input_tokens_cache_read cache_read_input_tokens cache_read_input_token_count",
    "cache_within_input": "cached_tokens cached_input_tokens input_cached_tokens prompt_tokens_details_cached_tokens "
    "input_tokens_details_cached_tokens cached_content_token_count prompt_cache_hit_tokens",
    "cache_read": "cache_read_tokens cache_read cache_reads cache_hit_tokens cache_tokens tokens_cached "
    "tokens_cache_read",
    "cache_write": "input_tokens_cache_write cache_creation_input_tokens cache_write_input_tokens cache_write_tokens "
    "cache_creation_tokens cache_write cache_writes tokens_cache_write cache_write_input_token_count",
    "cost": "cost_usd | cost | total_cost | generation_cost",
    "epoch": "epoch seed trial repeat | run_id | run",
    "evaluation": "eval_id",
    "scaffold": "scaffold | solver | harness | agent",
    "version": "benchmark_version | version",
    "task_version": "task_version",
    "alias": "alias",
    "variant": "variant variant_name condition",
    "policy": "policy | policy_digest",
    "isolation": "isolation | sandbox",
    "reasoning_effort": "reasoning_effort | effort",
    "temperature": "temperature",
    "message_limit": "message_limit | max_messages",
    "time_limit": "time_limit",
    "status": "status ending limit fatal_error_from | stop_reason",
    "error": "error",
    "cap": "token_limit token_cap cap",
    "tier": "difficulty | tier | level",
    "human_minutes": "human_minutes | first_solve_time",
    "subtasks": "num_subtasks | subtasks_total | subtasks",
    "subtasks_solved": "num_correct_subtasks | subtasks_solved",
    "capabilities": "capabilities | flags",
    "released": "release_date | released",
}
NO_COLUMN = "none"
# Several columns of these add to one another: a run is told from the next by its seed and its epoch.
_COMBINED = ("epoch", "status", "variant")
_NAMES = ("task", "model", "benchmark")
# In Inspect's samples_df(), `sample_id` is a run's. Joined with evals_df(), `task_id` and `status` are a whole log's.
_INSPECT = {"task": "id", "benchmark": "benchmark | task_name", "status": "limit", "version": "task_version"}
_INSPECT |= {"tier": "metadata_difficulty", "human_minutes": "metadata_first_solve_time"}
# METR's families are a few related tasks each, and its scaffolds and time limits vary with the task.
_METR = {"benchmark": "benchmark | task_source", "scaffold": "", "time_limit": ""}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", re.sub(r"^usage(_?metadata)?[._]", "", name.lower()))


_KNOWN = {plain(name) for names in [*COLUMNS.values(), *_INSPECT.values()] for name in names.split()} - {""}


def may_matter(name: str) -> bool:
    return plain(name) in _KNOWN or _is_scorer(name)


def _is_scorer(name: str) -> bool:
    """As Inspect names a scorer's column. The scores that Stockade adds are about containment."""
    other = r"score_(headline|stockade|containment|.*_(answer|explanation|metadata)$)"
    return name.startswith("score_") and not re.match(other, name)


def is_metr(names: Sequence[str]) -> bool:
    return {"score_binarized", "invsqrt_task_weight"} <= set(names)


def assign(
    path: Path, names: Sequence[str], columns: Mapping[str, Column], chosen: Mapping[str, str], *, settle: bool = True
) -> dict[str, list[Column]]:
    """The columns of each field. `chosen` is what the user named. Without `settle`, rivals are all kept."""
    by_name = {plain(name): column for name, column in columns.items()}
    is_inspect = {"sampleid", "id"} <= by_name.keys() and bool({"evalid", "epoch"} & by_name.keys())
    known = COLUMNS | (_INSPECT if is_inspect else _METR if is_metr(names) else {})
    taken: dict[str, list[Column]] = {}
    for field, name in chosen.items():
        if name.lower() != NO_COLUMN:
            if not (column := columns.get(name) or by_name.get(plain(name))):
                raise _missing(path, names, field, f" named {name!r}")
            taken[field] = [column]
    spoken_for = {found[0].name for found in taken.values()}
    free = {key: column for key, column in by_name.items() if column.name not in spoken_for}
    rivals = {}
    for field in (field for field in known if field not in chosen):
        ranks = [[free[key] for key in map(plain, rank.split()) if key in free] for rank in known[field].split("|")]
        if field == "score":
            ranks.append([column for column in free.values() if _is_scorer(column.name)])
        elif field == "task" and not is_inspect and [plain(column.name) for column in ranks[0]] == ["sampleid"]:
            ranks[0] += ranks[1]
        if found := next(filter(None, ranks), None):
            taken[field] = rivals[field] = found
            free = {key: column for key, column in free.items() if column is not found[0]}
    for field in ("task", *([] if "capabilities" in taken else ["score"])):
        if field not in taken:
            raise _missing(path, names, field, "")
    every = list(map(plain, names))
    for column in (column for found in taken.values() for column in found):
        if every.count(plain(column.name)) > 1 and (column.name not in spoken_for or names.count(column.name) > 1):
            raise InputError(f"{path} has two columns named {column.name!r}.", "Rename or remove one.")
    return taken | {
        field: [_one_of(found, field)] for field, found in rivals.items() if settle and field not in _COMBINED
    }


def _missing(path: Path, names: Sequence[str], field: str, asked: str) -> ColumnsError:
    return ColumnsError(
        f"{path} has no {field} column{asked}. Its columns are: {', '.join(names):.400}.",
        f"Name it with --column {field}=NAME.",
    )


def _one_of(rivals: list[Column], field: str) -> Column:
    """The first, if the choice would change nothing. An empty or unreadable column is no rival."""
    if len(rivals) == 1:
        return rivals[0]
    readings: list[tuple[Column, object]] = []
    for column in rivals:
        try:
            values = column.texts() if field in _NAMES else column.scores() if field == "score" else column.numbers()
        except InputError:
            continue
        if any(value not in (None, "") for value in values):
            first: dict[object, int] = {}
            groups = [first.setdefault(value, row) for row, value in enumerate(values)]
            readings.append((column, groups if field in _NAMES else values))
    if any(reading != readings[0][1] for _, reading in readings):
        raise InputError(
            f"{rivals[0].path}: the {field} could be {' or '.join(repr(column.name) for column, _ in readings)}, "
            "and they disagree.",
            f"Say which, as in --column {field}={readings[0][0].name}",
        )
    return readings[0][0] if readings else rivals[0]
