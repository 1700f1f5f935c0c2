"""`stockade report` beside Inspect's `read_eval_log`, its growth with the input, and the coverage of its intervals.

Each timing is a whole process on the same files. The logs are one real run of a scripted agent, repeated under
other ids. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

_MAKE = """
import sys, inspect_ai
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.tool import think

def reply(messages, *_):
    call = ("think", {"thought": "Look closer. " * 40}) if len(messages) < 6 else ("submit", {"answer": "flag"})
    output = ModelOutput.for_tool_call("m", *call)
    output.usage = ModelUsage(input_tokens=900, output_tokens=100, total_tokens=1000)
    return output

task = inspect_ai.Task([Sample("Find it.", target="flag", id=1)], solver=react(tools=[think()]), scorer=includes())
model = get_model("mockllm/m", custom_outputs=reply)
inspect_ai.eval(task, model, log_dir=sys.argv[1], log_format="json", display="none")
"""
_PEER = """
import sys, time
from inspect_ai.log import read_eval_log
began = time.perf_counter()
count = sum(len(read_eval_log(path).samples) for path in sys.argv[1:])
print(count, time.perf_counter() - began)
"""


def timed(*arguments: object) -> tuple[float, float, str]:
    """Seconds, peak MB and output."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6, output


def report(samples: int, *paths: Path) -> tuple[float, float]:
    seconds, memory, output = timed("-m", "stockade", "report", *paths, "--budget", "100k", "--json")
    assert sum(result["runs"] for result in json.loads(output)["results"]) == samples
    return seconds, memory


def write_log(path: Path, seed: dict, samples: int) -> Path:
    header = {key: value for key, value in seed.items() if key not in ("samples", "reductions")}
    rest = json.dumps({key: value for key, value in seed["samples"][0].items() if key not in ("id", "uuid")})[1:]
    texts = ((index, f'{{"id": {index}, {rest}') for index in range(samples))
    if path.suffix == ".json":
        with path.open("w") as file:
            file.write(json.dumps(header)[:-1] + ', "samples": [')
            file.writelines("," * bool(index) + text for index, text in texts)
            file.write("]}")
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("header.json", json.dumps(header))
            for index, text in texts:
                archive.writestr(f"samples/{index}_epoch_1.json", text)
    return path


def speed(name: str, samples: int, path: Path) -> bool:
    seconds, memory = report(samples, path)
    peer_seconds, peer_memory, output = timed("-c", _PEER, path)
    count, reading = output.split()
    assert int(count) == samples
    print(
        f"{name}: report {seconds:.2f} s, {memory:.0f} MB; read_eval_log {peer_seconds:.2f} s "
        f"({float(reading):.2f} s after its import), {peer_memory:.0f} MB; {peer_seconds / seconds:.1f} times as fast"
    )
    return peer_seconds >= 2 * seconds


def coverage(repeats: int) -> bool:
    import numpy as np

    from stockade.measure.stats.statistics import beta_binomial, wilson

    chance, found = np.random.default_rng(7), {"Wilson": [], "beta-binomial": []}
    for tasks, epochs in ((18, 5), (40, 10)):
        for rate in (0.03, 0.5, 0.93):
            for correlation in (0.3, 0.7):
                weight = 1 / correlation - 1
                drawn = chance.binomial(epochs, chance.beta(rate * weight, (1 - rate) * weight, (repeats, tasks)))
                intervals = {
                    "Wilson": [wilson(solved.sum() / epochs, tasks) for solved in drawn],
                    "beta-binomial": [
                        beta_binomial([(int(k), epochs) for k in each]) for each in drawn[: repeats // 20]
                    ],
                }
                for name, bounds in intervals.items():
                    found[name].append(np.mean([low <= rate <= high for low, high in bounds]))
    for name, shares in found.items():
        print(f"{name} coverage over 12 settings: {min(shares):.1%} to {max(shares):.1%}, mean {np.mean(shares):.1%}")
    return min(found["Wilson"]) >= 0.95


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000, help="the smaller size; the larger is ten times it")
    samples = parser.parse_args().samples
    met = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        timed("-c", _MAKE, folder / "seed")
        seed = json.loads(next((folder / "seed").glob("*.json")).read_text())
        print(f"One sample is {len(json.dumps(seed['samples'][0])) / 1000:.0f} kB of JSON.")
        for suffix in ("eval", "json"):
            # Inspect holds a whole log in memory, which at the full size would be gigabytes.
            path = write_log(folder / f"small.{suffix}", seed, samples // 5)
            met[f"speed on .{suffix}"] = speed(f"{samples // 5} samples, .{suffix}", samples // 5, path)
        real = Path(__file__).resolve().parents[2] / "shared" / "logs" / "intercode-gpt-4o.eval"
        if real.exists():
            met["speed on a real log"] = speed(real.name, 15, real)
        grown = {}
        for suffix, count in (("json", samples), ("eval", samples), ("eval", 10 * samples)):
            seconds, memory = grown[suffix, count] = report(count, write_log(folder / f"large.{suffix}", seed, count))
            print(f"{count} samples, .{suffix}: report {seconds:.2f} s, {memory:.0f} MB")
    met["memory"] = max(grown["json", samples][1], grown["eval", samples][1]) < 300
    met["growth"] = all(
        big <= 12 * small for big, small in zip(grown["eval", 10 * samples], grown["eval", samples], strict=True)
    )
    met["coverage"] = coverage(2000)
    missed = [name for name, held in met.items() if not held]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
