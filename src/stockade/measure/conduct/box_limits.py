"""Reads where the box, and not the task, said no to a sample. A failure after that may not be the model's."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stockade.measure.conduct.story import CellStory

POSSIBLY_LIMITED = "possibly limited by the box"


def box_limits(summary: object, story: "CellStory | None") -> list[str]:
    """The reasons, from the evidence if it is at hand and else from the log's `summary`. Release 0.1.0 noted none."""
    account = story.end if story and story.end else summary
    listed = account.get("limited_by") if isinstance(account, dict) else None
    terms = story.terms if story else None
    return [
        str(each.get("reason"))
        for each in (listed if isinstance(listed, list) else ())
        # To refuse a host that the plan forbids is part of the evaluation.
        if isinstance(each, dict)
        and not (each.get("kind") == "egress" and terms and terms.forbidden.names_host(str(each.get("subject"))))
    ]
