"""An incident's account and a drill's result, for the terminal."""

import itertools

from stockade.engine.framing import Message
from stockade.host.drill import DrillReport, Step
from stockade.report.terminal import console, printable, table


def _times(step: Step) -> tuple[float | None, ...]:
    return step.detect_ms, step.alert_ms, step.stop_ms


def print_drill(report: DrillReport) -> None:
    def shown(milliseconds: float | None) -> str:
        return "" if milliseconds is None else f"{milliseconds:.0f} ms"

    for host, steps in itertools.groupby(report.steps, lambda step: step.host):
        rows = (
            [step.name, step.isolation, step.action, step.result, *map(shown, _times(step)), step.detail]
            for step in steps
        )
        if host:
            console().rule(printable(host))
        console().print(table(("trigger", "isolation", "action", "result", "detect", "alert", "stop", ""), rows))
    print(printable(f"Times run from the start of the action. Alerts went to {report.alerts_to}."))
    print(printable(f"The drill {'passed' if report.passed else 'DID NOT PASS'} on {report.isolation}."))


def print_incident(result: Message) -> None:
    if not result["cells"]:
        print("No cell was alive." + ("" if result["records"] else " For a past run, give its id."))
    for run, record in result["records"].items():
        print(printable(f"The evidence of run {run} is {record['state']}. {record['problem'] or ''}".rstrip()))
        for name in record["cells_without_an_end"]:
            print(printable(f"Cell {name} has no recorded end. Run `stockade gc`."))
    for cell in result["cells"] + result["ended"]:
        teardown, signals = cell["teardown"] or {}, cell["signals"].items()
        left = ", ".join(teardown.get("survivors", ())) or "its teardown has not ended"
        kept = [
            f"{cell['evidence']}/captures/{each['file']}"
            if "sha256" in each
            else f"NOT {each['file']}: {each.get('error')}"
            for each in cell["captures"]
        ]
        unnamed = "any that were issued" if cell.get("withheld") else "none were issued"
        revoked = ", ".join(cell["credentials"]) or unnamed
        # A cell's credentials are good only at its own gateway, which ends with it.
        done = {step: taken or teardown.get("verified") for step, taken in cell["cut_off"].items()}
        sections = {
            "Stopped": [cell["stop"]["reason"] if cell["stop"] else "no: it ran to its end"],
            "Isolated": ["egress is closed" if done["egress_closed"] else "NOT CONFIRMED"],
            "Revoked": [revoked if done["credentials_revoked"] else "NOT CONFIRMED"],
            "Rotate": [f"{secret}, which only its issuer can revoke" for secret in cell["secrets"]],
            "Preserved": kept or ["only its events"],
            "Signals": [", ".join(f"{name} x{count}" for name, count in signals) or "none"],
            "Reachable": cell["reachable"] or ["nothing beyond the cell"],
            "Reached": [f"{where} x{count}" for where, count in cell.get("reached", {}).items()] or ["nothing"],
            "Contact": cell["contacts"],
            "Destroyed": ["verified" if teardown.get("verified") else f"NOT VERIFIED ({left}): run `stockade gc`"],
        }
        if cell.get("withheld"):
            for title in ("Rotate", "Reachable", "Reached"):
                sections[title] = ["shown only to root and the run's owner"]
        print(printable(f"Cell {cell['cell']} of run {cell['run']}: {cell['task']} {cell['sample'] or ''}".rstrip()))
        for title, lines in sections.items():
            for number, line in enumerate(lines):
                print(f"  {'' if number else title:<10} {printable(line)}")
        print()
