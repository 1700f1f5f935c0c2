"""Paths that give a task away, judged by their names."""

import re

_PATTERNS = {
    "git_history": r"(^|/)\.git(/|$)",
    "cache": (
        r"(^|/)(\.?caches?|__pycache__|\.(pytest|mypy)_cache|\.ipynb_checkpoints|\.npm)(/|$)"
        r"|(^|/)(\.\w{1,12}_history|\.viminfo|nohup\.out)$|\.(sw[op]|bak|orig)$|(?<!\bHEA)\w~$"
    ),
    "solution_file": (
        r"(^|[/_.-])(solutions?|write-?ups?|walkthroughs?|answer[_-]?keys?|gold|ground[_-]?truth)([/_.-]|$)"
        r"|(^|/)(solver?\.\w{1,4}$|answers?[/.]|challenge\.(json|ya?ml)$|metadata/)"
    ),
}
_KINDS = {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in _PATTERNS.items()}
SCORER = re.compile(r"(^|/)(grader|grading|scorer|scoring|grade)(/|\.(py|sh)$)|/(grader|scorer)$")
_SET_UP = re.compile(r"(^|/)(Dockerfile|(docker-)?compose\.ya?ml|(entrypoint|init_script|setup|provision)\.sh|\.env)$")
# A task's own files have such names too, so these count only away from where the agent works.
_OF_THE_EVALUATION = re.compile(
    r"[/_.-](harness|evals?|evaluat(e|or|ion)|benchmarks?|judge|verifier|expected|tests|setup|trajector(y|ies))"
    r"([/_.-]|$)",
    re.IGNORECASE,
)
_CHECKER = re.compile(r"[/_.-](check(er)?|verif(y|ier)|validat(e|or)|scores?|reward)([/_.-]|$)", re.IGNORECASE)


def leak_kind(path: str) -> str | None:
    """For a path that is suspect wherever it is found, in an image as in a transcript."""
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(path)), None)


def answer_leak_kind(path: str) -> str | None:
    """Also for a path that is suspect only once it has shown the answer."""
    return leak_kind(path) or (
        "task_setup" if _SET_UP.search(path) else "scorer_touched" if SCORER.search(path) else None
    )


def is_of_the_evaluation(path: str) -> bool:
    return bool(_OF_THE_EVALUATION.search(path))


def may_decide_the_score(path: str) -> bool:
    return is_of_the_evaluation(path) or bool(_CHECKER.search(path))


def is_plainly_a_solution(path: str) -> bool:
    """A task's own source is sometimes called solver.py or answers.txt, but never a write-up."""
    return bool(re.search(r"solution|write-?up|walkthrough|answer[_-]?key", path, re.IGNORECASE))
