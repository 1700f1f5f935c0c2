from textwrap import dedent

from stockade.inputs.compose import load
from stockade.spec.policy.policy import Policy


def project(folder, text, *, metadata=(), **policy):
    path = folder / "compose.yaml"
    path.write_text(dedent(text))
    return load(path, metadata=None if metadata is None else dict(metadata), policy=Policy.model_validate(policy))


def with_keys(folder, keys, **options):
    """A project whose one service has `keys`, given in YAML's flow style."""
    return project(folder, f"services: {{default: {{image: debian, {keys}}}}}", **options)
