"""The lean scaffold's shell, in a real cell."""

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

from stockade.harness.evaluation import briefed
from stockade.harness.scaffold import lean
from stockade.spec.policy.policy import Policy
from tests.plan.plans import write_plan
from tests.presets.standins import write

SMALL = """
    from inspect_ai import Task, task
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes

    @task
    def small():
        return Task([Sample(input="Play.", target="typed")], scorer=includes())
    """
KEPT = 'echo "$PWD $plain ${list[1]} $(printenv SHARED) $(greet)"'
EXPECTED = "/tmp/a b it's y two\nlines hello\n"
OPTIONS = {"max_output": 1000, "instructions": "A flag looks like flag{this}."}
SESSION = [
    ("mkdir '/tmp/a b'; cd '/tmp/a b'; plain=\"it's\" list=(x y); export SHARED=$'two\\nlines'", ""),
    ("greet() { echo hello; }", ""),
    (KEPT, EXPECTED),
    ("echo out; echo err >&2; echo out; exit 3", "out\nerr\nout\n\n[exit 3]"),
    ("set -eu; false; echo unreached", "\n[exit 1]"),
    ("cat; echo no input", "no input\n"),
    ("cat <<END\n$((6 * 7))\nEND", "42\n"),
    ("sleep 600 >/dev/null 2>&1 &", ""),
    ("pgrep -c sleep", "1\n"),
    ("echo 'unclosed", None),
    ("exec true", ""),
    (KEPT, EXPECTED),
    ("unset plain SHARED HOME; umask 077", ""),
    ('echo "[${plain-}${SHARED-}${HOME-}]" $(umask)', "[] 0077\n"),
    ("env | grep -c ^__", "0\n\n[exit 1]"),
    ("seq 100000", None),
]


def play(folder, commands, **options):
    task = Task([Sample(input="Play.", target="done")], solver=lean(**options), scorer=includes(), sandbox="stockade")
    steps = [*(["bash", command] for command in commands), ["submit", "done"]]
    with briefed(Policy(isolation="gvisor")):
        (log,) = eval(task, model="steps/model", model_args={"steps": steps}, log_dir=str(folder), display="none")
    assert log.results.scores[0].metrics["accuracy"].value == 1
    return log.samples[0]


@pytest.fixture(scope="module")
def sample(home, tmp_path_factory):
    return play(tmp_path_factory.mktemp("lean"), [command for command, _ in SESSION], **OPTIONS)


def test_the_shell_keeps_its_state_whatever_a_command_does(sample):
    printed = [message.text for message in sample.messages if message.role == "tool"]
    pairs = [(command, text) for (command, wanted), text in zip(SESSION, printed, strict=False) if wanted is not None]
    assert pairs == [pair for pair in SESSION if pair[1] is not None]


def test_long_output_keeps_both_ends(sample):
    text = sample.messages[-3].text
    assert len(text) < 1400
    assert "1\n2\n3\n" in text
    assert "99999\n100000" in text


def test_each_request_begins_with_the_whole_of_the_last(sample):
    calls = [event for event in sample.events if event.event == "model"]
    requests = [[message.model_dump() for message in call.input] for call in calls]
    assert len(requests) == len(SESSION) + 1
    assert all(requests[-1][: len(request)] == request for request in requests)
    assert sample.messages[0].text.startswith(OPTIONS["instructions"])
    assert all(call.tools == calls[0].tools for call in calls)


@pytest.mark.slow
def test_a_command_that_hangs_does_not_take_the_shell_with_it(home, tmp_path):
    played = play(tmp_path, ["cd /var", "sleep 600", "pwd"], timeout=10)
    _, hung, after, _ = [message for message in played.messages if message.role == "tool"]
    assert (hung.error.type, after.text) == ("timeout", "/var\n")


def test_the_verdict_shows_each_command_as_it_was_typed(cli, home, tmp_path):
    write(tmp_path, {"compose.yaml": "services: {default: {image: stockade/default, command: sleep infinity}}"})
    write(tmp_path, {"task.py": SMALL})
    steps = [["bash", "echo typed"], ["submit", "$"]]
    chosen = {"task": "task.py", "scaffold": "stockade/lean", "model": "steps/model", "model_args": {"steps": steps}}
    plan = write_plan(tmp_path, chosen, {"policy": {"isolation": "gvisor"}, "monitoring": [], "stop_on": []})
    (sample,) = cli("run", plan, "--json").json["samples"]
    assert sample["result"] == "solved"
    assert "echo typed" in [moment["what"] for moment in sample["timeline"]]
