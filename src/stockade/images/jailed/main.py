"""The jail's one command, which does the job that its arguments name."""

import json
import sys
from pathlib import Path

INPUT, OUTPUT = Path("/input"), Path("/output")


def main() -> None:
    job, *arguments = sys.argv[1:]
    first = INPUT / "0"
    print("jailed", file=sys.stderr, flush=True)
    try:
        # Each job imports only what it needs, since a pull starts two for each layer.
        if job == "extract":
            from stockade.images.jailed.compression import extract

            extract(first, int(arguments[0]), int(arguments[1]), OUTPUT)
        elif job == "index":
            from stockade.images.jailed.tars import index

            OUTPUT.write_text(json.dumps(index(first)))
        elif job == "to-disk":
            from stockade.images.jailed.to_disk import to_disk

            sys.stdin.read()  # a jail may be started before its input is written
            to_disk(first, OUTPUT, needs_end=arguments == ["tree"])
        elif job == "to-tar":
            from stockade.images.jailed.from_disk import to_tar

            to_tar(first, OUTPUT)
        else:
            from stockade.images.jailed.from_disk import names_in

            disks = sorted(INPUT.iterdir(), key=lambda path: int(path.name))
            OUTPUT.write_text(json.dumps(sorted(names_in(disks, arguments))))
    except Exception as error:
        sys.exit(str(error) or repr(error))
