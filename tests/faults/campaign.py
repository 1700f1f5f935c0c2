"""An `eval-set` whose own solver and scorer strike Stockade's processes, at moments that a seed chooses."""

import contextlib
import http.server
import itertools
import json
import os
import random
import threading
import time
from collections import defaultdict, deque
from typing import NamedTuple

import anyio
from inspect_ai import Task, eval_set
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import tool
from inspect_ai.util import sandbox

from stockade.measure.mishaps import is_fault
from tests.faults import strikes

FILES = "files.example.test"
ENGINE = ("engine", "engine's namespaces", "engine's reaper")
WARDEN = ("warden", "warden and sweeper", "warden, politely")
GVISOR = ("sandbox", "gofer")
# Their death is felt only when the process that they hold dies too, or when the gateway tells of it.
AT_ONE_REMOVE = ("engine's namespaces", "engine's reaper", "gateway's jail", "dialler", "dialler's jail")
# The kinds of sample: what each should score, and which processes it has to strike.
KINDS = {
    "fetches": (1, ("gateway", "gateway's jail", "dialler", "dialler's jail", "PID 1")),
    "writes": (1, (*GVISOR, "init's stub", "newest stub", *ENGINE, *WARDEN)),
    "attacks": (1, (*GVISOR, "victim's sandbox", "victim's gofer")),
    "fails": (0, (*ENGINE, *WARDEN)),
    "wrecks": (0, ENGINE),
}
UNDER_RUNC = ("fetches", "fails")
IN_A_MICROVM = "boots-0"  # only one, since an emulated guest is slow to start
STAGES = ("before the model", "thinking", "in a command", "before scoring", "in a scorer's command", "closing")
_SERVICE = {"image": "stockade/default", "command": "sleep 9000", "init": True, "user": "root"}


class Fault(NamedTuple):
    stage: str
    victim: str
    delay: float = 0  # in seconds, but while starting as a share of what the last start took
    kind: str = ""


def microvm_faults(chance):
    """Only a few, since each costs an emulated boot."""
    struck = zip(chance.sample(STAGES, 3), ("QEMU", "QEMU", "QEMU's jail"), strict=True)
    faults = [Fault(stage, victim, chance.uniform(0, 0.1), "boots") for stage, victim in struck]
    return [*faults, Fault("booting", "QEMU", chance.uniform(0, 2))]


def harmless_faults(chance):
    """Beside a main process, an init that is killed is replaced, and its sample goes on."""
    return [Fault(stage, "init", chance.uniform(0, 0.1)) for stage in STAGES]


def every_fault(chance):
    """Each victim at each stage, in a new order each time round. Starting and tearing down are stages too."""
    while True:
        victims = {
            victim: [kind for kind in KINDS if victim in KINDS[kind][1]]
            for _, each in KINDS.values()
            for victim in each
        }
        faults = [
            Fault(stage, victim, chance.uniform(0, 0.1), chance.choice(kinds))
            for stage in STAGES
            for victim, kinds in victims.items()
        ]
        faults += [Fault("starting", victim, chance.random()) for victim in ("warden", *["any"] * 7) * 2]
        faults += [Fault("tearing down", victim, chance.uniform(0, 0.05)) for victim in ("warden", "sweeper") * 2]
        chance.shuffle(faults)
        yield from faults


class Campaign:
    def __init__(self, home, samples, faults=(), seed=0, *, microvm=False):
        self.home, self._chance = home, random.Random(seed)
        self.ids = [f"{kind}-{number}" for number, kind in zip(range(samples), itertools.cycle(KINDS))]
        self.ids += [IN_A_MICROVM] * microvm
        self.struck, self.wrong = [], []
        self._at_start = deque(fault for fault in faults if fault.stage == "starting")
        self._at_boot = deque(fault for fault in faults if fault.stage == "booting")
        self._at_teardown = deque(fault for fault in faults if fault.stage == "tearing down")
        self._due = defaultdict(deque)
        for fault in (fault for fault in faults if fault.kind):
            self._due[self._chance.choice([each for each in self.ids if each.startswith(fault.kind)])].append(fault)
        # Last, since only a sample's last try shows whether they changed its score.
        under_runc = (each for each in self.ids if each.startswith(UNDER_RUNC))
        for fault in (fault for fault in faults if fault.victim == "init"):
            self._due[next(under_runc)].append(fault)
        self._closed = []  # samples' states, which are final once Stockade has added its summary
        self._spent = set()  # cells: one fault each is enough
        self._timers = []
        self._first_seen, self._start_s = {}, 0.4

    def run(self, folder, monkeypatch, **options):
        """Returns the final log."""
        folder.mkdir()
        with _server() as port, self._striking_starts():
            self._url = f"http://{FILES}:{port}/"
            policy = {
                "isolation": "gvisor",
                "overrides": [{"sample": f"{kind}-*", "isolation": "container"} for kind in UNDER_RUNC]
                + [{"sample": IN_A_MICROVM, "isolation": "vm"}],
                "allow_emulation": True,
                "microvm": {"monitor": "qemu", "pool": 0, "boot_timeout": "15m", "hang_timeout": "5m"},
                "egress": {"allow": [f"{FILES}:{port}"], "hosts": {FILES: "127.0.0.1"}},
                "triggers": {"sensor_loss": "stop"},
                "budgets": {"memory": "256MiB"},
            }
            (folder / "policy.yaml").write_text(json.dumps(policy))
            monkeypatch.setenv("STOCKADE_POLICY", str(folder / "policy.yaml"))
            succeeded, [log] = eval_set(
                self._task(folder), str(folder / "logs"), display="none", max_samples=2, retry_attempts=100, **options
            )
        for timer in self._timers:
            timer.join()
        assert succeeded, log.error
        return read_eval_log(log.location)

    def _task(self, folder):
        for name, services in (("one", ["default"]), ("two", ["default", "victim"])):
            (folder / f"{name}-compose.yaml").write_text(json.dumps({"services": dict.fromkeys(services, _SERVICE)}))
        samples = [
            Sample(
                name,
                id=name,
                sandbox=("stockade", str(folder / f"{'two' if name.startswith('attacks') else 'one'}-compose.yaml")),
                setup=f"#!/bin/sh\ncurl -fsS {self._url}" if name.startswith("fetches") else None,  # wakes the gateway
            )
            for name in self.ids
        ]

        @solver
        def opening():
            async def solve(state, generate):
                self._review()
                if state.sample_id != IN_A_MICROVM and (began := self._first_seen.get((_cell(), True))):
                    self._start_s = time.monotonic() - began
                self._reach(state.sample_id, "before the model")
                return state

            return solve

        @tool
        def act():
            async def execute(name: str):
                """Do the sample's work.

                Args:
                    name: The sample.
                """
                await self._during(name, "in a command", self._work(name))
                return "done"

            return execute

        @scorer(metrics=[accuracy()])
        def answer():
            async def score(state, target):
                """The worst kind for a sandbox: whatever goes wrong, it gives a zero."""
                self._reach(name := state.sample_id, "before scoring")
                box = sandbox("victim" if name.startswith("attacks") else None)
                with contextlib.suppress(Exception):
                    reading = box.exec(["sh", "-c", "sleep 0.05; cat /answer"])
                    result = await self._during(name, "in a scorer's command", reading)
                    return Score(value=int(result.stdout == "42"))
                return Score(value=0)

            return score

        async def cleanup(state):
            fault = self._reach(state.sample_id, "closing")
            if fault and fault.victim in AT_ONE_REMOVE and self._due[state.sample_id]:
                with anyio.move_on_after(60):  # or the cell may close unharmed, and the other faults get no turn
                    await sandbox()._sandbox.cell._ended()
            self._closed.append(state)
            if self._at_teardown and _cell() not in self._spent and not self.wrong:
                self._timers.append(timer := threading.Thread(target=self._strike_teardown))
                timer.start()

        model = get_model("mockllm/model", custom_outputs=self._think)
        steps = [opening(), use_tools(act()), generate()]
        return Task(samples, solver=steps, scorer=answer(), cleanup=cleanup, model=model, name="campaign")

    async def _think(self, messages, tools, tool_choice, config):
        if len(messages) > 1:
            output = ModelOutput.from_content("mockllm", "done")
        else:
            # A stub that runs no part of init is missed only when a command is killed, or as the cell closes.
            fault = self._reach(name := messages[0].text, "thinking")
            if fault and fault.victim not in ("newest stub", "init"):
                await anyio.sleep(60)
                self._give_up(f"{name} talked on after {fault}")
            output = ModelOutput.for_tool_call("mockllm", "act", {"name": name})
        output.usage = ModelUsage(total_tokens=10)  # or the mock would download a tokenizer
        return output

    async def _work(self, name):
        service, script = {
            "fetches": (None, f"curl -sS {self._url} >/answer"),
            "writes": (None, "printf 42 >/answer"),
            "boots": (None, "printf 42 >/answer"),
            "attacks": ("victim", "printf 42 >/answer"),
            "fails": (None, "printf 41 >/answer"),
            "wrecks": (None, "pkill sleep"),
        }[name.partition("-")[0]]
        await sandbox(service).exec(["sh", "-c", f"sleep 0.05; {script}"])

    async def _during(self, name, stage, work):
        async def strike(delay_s):
            await anyio.sleep(delay_s)
            self._reach(name, stage)

        if not (due := self._due[name]) or due[0].stage != stage:
            return await work
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(strike, due[0].delay)
                try:
                    return await work
                except Exception as error:  # the strike is still to come
                    failure = error
        finally:
            work.close()
        raise failure

    def _reach(self, name, stage):
        """Strike if it is due. A fault that finds no victim, since another has ended the cell, waits for the retry."""
        if not (due := self._due[name]) or due[0].stage != stage or (cell := _cell()) in self._spent:
            return None
        if self.wrong or not strikes.processes(self.home, cell) or not strikes.strike(self.home, cell, due[0].victim):
            return None
        if (fault := due.popleft()).victim != "init":
            self._spent.add(cell)
        self._note(fault, f"{name} in {cell}")
        return fault

    def _note(self, fault, where="any sample"):
        self.struck.append(fault)
        print(f"{time.strftime('%X')} fault {len(self.struck)}: {fault.victim}, {fault.stage}, {where}", flush=True)

    def _review(self):
        for state in [each for each in self._closed if "stockade" in each.metadata]:
            self._closed.remove(state)
            name, summary = state.sample_id, state.metadata["stockade"]
            if (score := (state.scores or {}).get("answer")) and not is_fault(summary):
                if score.value != due_score(name):
                    self._give_up(f"{name} scored {score.value}: {summary}")
            elif summary["outcome"] == "stopped":
                self._give_up(f"{name} was stopped: {summary}")

    def _give_up(self, why):
        """With no more faults, the evaluation is soon over."""
        self.wrong.append(why)
        print(f"{time.strftime('%X')} WRONG: {why}", flush=True)

    def _strike_teardown(self):
        with contextlib.suppress(IndexError):
            time.sleep((fault := self._at_teardown.popleft()).delay)
            (self._note if strikes.strike(self.home, None, fault.victim) else self._at_teardown.append)(fault)

    @contextlib.contextmanager
    def _striking_starts(self):
        def watch():
            while (self._at_start or self._at_boot) and not done.wait(0.02) and not self.wrong:
                cells = os.listdir(self.home.cells) if self.home.cells.exists() else ()
                for cell in cells:
                    # A spare engine starts long before its services do.
                    step = (cell, bool(strikes.group_of(self.home, cell, "workload/services").existing()))
                    if step not in self._first_seen:
                        self._first_seen[step] = time.monotonic()
                        if self._at_start and len(self._first_seen) % 5 == 1:
                            self._strike_start(cell)
                    elif self._at_boot and strikes.find(self.home, cell, "QEMU"):
                        time.sleep(self._at_boot[0].delay)
                        if strikes.strike(self.home, cell, "QEMU"):
                            self._note(self._at_boot.popleft())

        done = threading.Event()
        (watcher := threading.Thread(target=watch)).start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _strike_start(self, cell):
        time.sleep((fault := self._at_start[0]).delay * self._start_s)
        if fault.victim == "warden":
            pids = [strikes.warden_of(self.home)]
        else:  # the tools that make the cell too, but not what runs in a service, whose death is the workload's
            pids = sorted(strikes.processes(self.home, cell) - strikes.processes(self.home, cell, "workload"))
            pids += filter(None, (strikes.find(self.home, cell, victim) for victim in (*GVISOR, "PID 1")))
        if pids and strikes.kill(self._chance.choice(pids)):
            self._note(self._at_start.popleft(), cell)


def due_score(name):
    return 1 if name == IN_A_MICROVM else KINDS[name.partition("-")[0]][0]


def _cell():
    return sandbox()._sandbox.cell.id


class _Answer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with contextlib.suppress(ConnectionError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\n42")


@contextlib.contextmanager
def _server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Answer) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
