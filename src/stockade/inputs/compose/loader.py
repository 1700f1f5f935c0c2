"""Reads YAML's bare scalars as the text that Compose makes of them."""

import re

import yaml

from stockade.spec.document import StrictLoader


class ComposeLoader(StrictLoader):
    """To Compose `no` and `22:22` are text, but `0755` is 493 and `1.10` is 1.1, even as a variable's value."""


def _integer(_: ComposeLoader, node: yaml.Node) -> str:
    digits = node.value.replace("_", "")
    return str(int(digits, 8 if re.fullmatch("[-+]?0[0-7]+", digits) else 0))


def _fraction(_: ComposeLoader, node: yaml.Node) -> str:
    """Go's shortest form, which has an exponent from a million upwards."""
    number = float(node.value.replace("_", ""))
    digits = next(count for count in range(1, 18) if float(f"{number:.{count}g}") == number)
    return f"{number:.{digits - 1}e}" if abs(number) >= 1e6 else repr(number).removesuffix(".0")


ComposeLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in StrictLoader.yaml_implicit_resolvers.items()
}
for _tag, _pattern, _make in (
    ("!integer", r"[-+]?(0[0-7]{0,20}|[1-9][0-9_]{0,17}|0x[0-9a-fA-F]{1,15}|0o[0-7]{1,20}|0b[01]{1,62})", _integer),
    ("!fraction", r"[-+]?(\.[0-9]{1,99}|[0-9]{1,99}(\.[0-9]{0,99})?)([eE][-+]?[0-9]{1,2})?", _fraction),
    ("!truth", "true|True|TRUE|false|False|FALSE", lambda _, node: node.value.lower()),
):
    ComposeLoader.add_implicit_resolver(_tag, re.compile(rf"(?:{_pattern})\Z"), list("-+.0123456789tTfF"))
    ComposeLoader.add_constructor(_tag, _make)
