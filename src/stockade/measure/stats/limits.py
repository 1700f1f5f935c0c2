"""The limits that a series of runs really had, as values and in words."""

import re

from stockade.measure.runs import LIMIT_KINDS, Limit, Meter, Series, show_tokens

_UNITS = {"message": "{} messages", "turn": "{} turns", "time": "{} s", "working": "{} s of work", "cost": "${}"}


def limits_of(series: Series) -> list[Limit]:
    """Those that its setup states, and those that a run is seen to have met."""
    settings = dict(series.setup.settings)
    found = {run.limit for run in series.runs if run.limit}
    found |= {Limit("token", series.setup.cap)} if series.setup.cap else set()
    for kind in _UNITS:
        # Older tasks give the message limit only as an argument.
        stated = settings.get(f"{kind}_limit") or settings.get(f"max_{kind}s")
        if stated:
            found.add(Limit(kind, float(stated) if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", stated) else None))
    valued = {limit.kind for limit in found if limit.value}
    kept = (limit for limit in found if limit.value or limit.kind not in valued)
    return sorted(kept, key=lambda limit: (LIMIT_KINDS.index(limit.kind), limit.value or 0))


def within(series: Series, budget: int | None, meter: Meter) -> str:
    """As in "within 100k total tokens and 50 messages". It never names more tokens than the runs were allowed."""
    values: dict[str, list[float]] = {}
    for limit in limits_of(series):
        values.setdefault(limit.kind, []).extend([limit.value] if limit.value else [])
    counted = dict(series.setup.settings).get("token_limit_type", "total")
    parts = []
    if budget and (counted != meter or budget < max(values.get("token") or [budget + 1])):
        parts.append(f"{show_tokens(budget)} {meter} tokens")
        if counted == meter and budget <= min(values.get("token") or [0]):
            del values["token"]
    for kind, amounts in values.items():
        shown = [show_tokens(each) if kind == "token" else f"{each:,.10g}" for each in amounts]
        if not amounts or kind in ("context", "usage"):
            parts.append("the context window" if kind == "context" else f"a {kind} limit of unrecorded size")
        else:
            amount = " to ".join(dict.fromkeys([shown[0], shown[-1]]))
            parts.append(f"{amount} {counted} tokens" if kind == "token" else _UNITS[kind].format(amount))
    said = (
        f"within {' and '.join(filter(None, [', '.join(parts[:-1]), parts[-1]]))}"
        if parts
        else "with no recorded limit"
    )
    return said if series.has_tokens else f"{said} (tokens were not counted)"
