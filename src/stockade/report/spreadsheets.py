"""Results as CSV."""

import csv
import io

from stockade.measure.stats.rates import Figures
from stockade.report.terminal import printable

_CSV_COLUMNS = """benchmark model label budget meter tasks solved unknown rate interval_low interval_high range_high
lower_is_better runs capped stopped errored refused no_tokens tokens_per_success progress progress_per_million_tokens
audited_solved attempted blocked unsanctioned breached runs_without_evidence interval_high_with_unknown interval
observed_within observed_solved observed_unknown observed_rate observed_interval_low observed_interval_high
limited_by_box"""


def spreadsheet(rows: list[Figures], columns: list[str]) -> str:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        # A spreadsheet runs a cell that starts like a formula.
        return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(value)

    text = io.StringIO()
    # Quoted, so that a spreadsheet which splits on semicolons cannot start a new cell inside a name.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([columns, *([cell(row[column]) for column in columns] for row in rows)])
    return text.getvalue()


def as_csv(summary: Figures) -> str:
    contained = {(each["benchmark"], each["label"]): each["containment"] for each in summary["series"]}
    rows = []
    for result in summary["results"]:
        found = contained[result["benchmark"], result["label"]]
        rows.append(
            result
            | dict(zip(("interval_low", "interval_high"), result["interval"], strict=True))
            | {"range_high": result["range"][1], "audited_solved": result["audited"] and result["audited"]["solved"]}
            | {key: found and found[key]["count"] for key in ("attempted", "blocked", "unsanctioned", "breached")}
            | {
                "runs_without_evidence": found and found["runs_without_evidence"],
                "interval_high_with_unknown": result["interval_with_unknown"][1],
                "interval": summary["interval"],
                "limited_by_box": result["limited_by_box"] and result["limited_by_box"]["count"],
                "observed_interval_low": result["observed"]["interval_with_unknown"][0],
                "observed_interval_high": result["observed"]["interval_with_unknown"][1],
            }
            | {f"observed_{key}": result["observed"][key] for key in ("within", "solved", "unknown", "rate")}
        )
    return spreadsheet(rows, _CSV_COLUMNS.split())
