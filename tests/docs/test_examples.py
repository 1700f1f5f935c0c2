"""The manual's examples use only keys, commands and flags that exist."""

import re
from pathlib import Path

import pytest
import typer
import yaml

from stockade.cli._main import application
from stockade.spec.assurance import Assurance
from stockade.spec.document import parse
from stockade.spec.policy.policy import Policy

ROOT = Path(__file__).parents[2]


def blocks(language, pages):
    return [block for page in pages for block in re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text())]


@pytest.mark.parametrize(("model", "page"), [(Policy, "policy"), (Policy, "watching"), (Assurance, "assurance")])
def test_the_examples_are_valid(model, page):
    documents = map(yaml.safe_load, blocks("yaml", [ROOT / f"docs/{page}.md"]))
    examples = [each for each in documents if each.keys() & model.model_fields.keys()]
    assert examples and all(parse(model, each, page) for each in examples)


def test_the_commands_and_their_flags_exist():
    text = "\n".join(blocks("(?:sh|console)", [ROOT / "README.md", *ROOT.glob("docs/*.md")]))
    lines = re.findall(r"(?m)^(?:\$ )?(?:sudo )?stockade (.*?)(?: -- | #| \| | && | '|$)", text)
    top, unknown = typer.main.get_command(application([])), []
    for words in map(str.split, lines):
        command = top.commands[words[0]]
        if len(words) > 1:
            command = getattr(command, "commands", {}).get(words[1], command)
        known = {flag for each in command.params for flag in [*each.opts, *each.secondary_opts]}
        unknown += [(words[0], word) for word in words if word.startswith("--") and word not in known]
    assert len(lines) > 40 and unknown == []
