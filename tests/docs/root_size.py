"""`python -m tests.docs.root_size` prints the rows of the table in docs/figures.md."""

from pathlib import Path

import grimp

import stockade

SOURCE = Path(stockade.__file__).parents[1]
OWN = ("warden", "cell", "engine", "gateway", "images")
SHARED = "The shared modules that they import"


def _lines(files) -> int:
    return sum(len(file.read_bytes().splitlines()) for file in files if file.is_file())


def sizes() -> dict[str, int]:
    folders = {name: (SOURCE / "stockade" / name).rglob("*") for name in OWN}
    rows = {f"`{name}/`": _lines(file for file in files if file.suffix != ".pyc") for name, files in folders.items()}
    graph = grimp.build_graph("stockade", exclude_type_checking_imports=True, cache_dir=None)
    imported = set().union(*(graph.find_upstream_modules(f"stockade.{name}", as_package=True) for name in OWN))
    shared = (name for name in imported if name.partition(".")[2].partition(".")[0] not in OWN)
    rows[SHARED] = _lines(SOURCE / f"{name.replace('.', '/')}.py" for name in shared)
    return rows | {"In all": sum(rows.values())}


if __name__ == "__main__":
    print("\n".join(f"| {name} | {round(lines, -2):,} |" for name, lines in sizes().items()))
