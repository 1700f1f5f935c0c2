import contextlib
import importlib.util
import io
import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.errors import InputError
from stockade.inputs.dockerfile.context import context_digest, list_context, pack_context
from stockade.inputs.dockerfile.needs import EVERYTHING, read_needs
from stockade.inputs.dockerfile.selection import Ignored
from stockade.spec.cell.image import canonical
from stockade.spec.files import read_text

STAGES = """\
ARG TAG=12
ARG BASE="debian:${TAG}" TOOL
FROM $BASE AS First
RUN echo one \\
    # a comment between lines

    two
FROM unused AS second
from ${TOOL:-busybox} as third
COPY --link --from=first /a /a
RUN --mount=type=bind,from=helper:1,target=/h ls
"""


def needs(text, target=None, **args):
    return read_needs(text, "Dockerfile", args, target)


def test_only_the_images_that_the_target_needs_are_named():
    assert needs(STAGES).bases == ["busybox:latest", "helper:1", "debian:12"]
    assert needs(STAGES, "FIRST", TAG="13").bases == ["debian:13"]
    assert read_needs(STAGES, "Dockerfile", {}, None, {"helper:1": Path()}).bases == ["busybox:latest", "debian:12"]


@pytest.mark.parametrize(
    ("line", "reads"),
    [
        ("COPY a ./b/*.c ../d/ /to", {"a", "b/*.c", "d"}),
        ('ADD ["a b", "https://example.test/$A", "/to"]', {"a b"}),
        ('COPY <<"END" /to\nEND', set()),
        ("COPY --chown=1 --from=other a b", set()),
        ("RUN --mount=source=a,target=/a --mount=type=bind,src=/b,dst=/b x", {"a", "b"}),
        ("RUN --mount=type=cache,target=/a --mount=from=other,target=/b x", set()),
        ("RUN echo COPY", set()),
        *((line, EVERYTHING) for line in ("COPY a . /to", "COPY a/$B /to", 'COPY "a b" /to', "COPY [ab] /to")),
        *((line, EVERYTHING) for line in ("RUN --mount=target=/a x", "RUN --mount=src=a,$B x", "ONBUILD COPY a b")),
    ],
)
def test_a_dockerfile_reads_the_paths_that_it_names_or_else_any(line, reads):
    assert needs(f"FROM a\n{line}\n").reads == reads


def test_only_what_is_read_travels_unless_a_link_leads_to_it(tmp_path):
    def listed(*reads):
        return {entry.name for entry in list_context(tmp_path, None, 1000, reads)}

    for name in ("src/a.c", "src/a.h", "src-2/b.c", "data/deep/f", "logs/run.eval"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "data/link").symlink_to("../src")
    assert listed() == set()
    assert listed("src/*.c", "data") == {"src", "src/a.c", "data", "data/deep", "data/deep/f", "data/link"}
    assert listed("data/link/a.c") == listed("data/l*") == listed("") > {"src/a.c", "logs/run.eval"}


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \t\n").encode(),
        lambda text: b"\n\n" + text.rstrip().encode(),
    ],
)
def test_a_dockerfile_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "Dockerfile").write_bytes(saved(STAGES))
    assert needs(read_text(path)) == needs(STAGES)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    (path := tmp_path / "Dockerfile").write_text(f"# café\n{STAGES}", encoding=encoding)
    with pytest.raises(InputError, match="not UTF-8"):
        read_text(path)


def test_a_here_document_holds_no_instruction():
    text = (
        "FROM a\nRUN <<-END\n\tFROM b\n\tEND\nRUN cat <<'A' >/a << B\nFROM c\nA\nFROM d\nB\n"
        "RUN echo '<<B' $((1<<2))\nONBUILD COPY <<C /c\nFROM e\nC\n"
    )
    assert needs(text).bases == ["a:latest"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no FROM line"),
        ("RUN x\nFROM a", "line 1: only ARG"),
        ("FROM a\nRUN x\n  && y", "line 3: '&&' is not"),
        ("FROM a\nRUN --network=host x", "would open the build's jail"),
        ("FROM a\nRUN --security=insecure x", "would open the build's jail"),
        ("# syntax=example.test/other\nFROM a", "Only Docker's own"),
        ("FROM a\nRUN <<END\nx", "never ends"),
        ("FROM a\nADD https://example.test/a.git#main /a", "git repository"),
    ],
)
def test_what_cannot_be_built_is_refused_by_line(text, cause):
    with pytest.raises(InputError, match=cause):
        needs(text)


@given(
    st.lists(
        st.sampled_from(
            [*"\n\n  \\#'\"${}:-=0a[]", "FROM ", " AS ", "ARG ", "RUN ", "COPY ", "SHELL ", "<<a", "--from="]
        )
    )
)
def test_any_text_is_read_or_refused(pieces):
    with contextlib.suppress(InputError):
        assert all(base == canonical(base) for base in needs("FROM a\n" + "".join(pieces)).bases)


@pytest.mark.parametrize(
    ("rules", "ignored", "kept"),
    [
        ("*.md\n!README.md", ["a.md"], ["README.md", "docs/a.md", "a.MD"]),
        ("**/*.pyc", ["a.pyc", "a/b/c.pyc"], ["a.pycx"]),
        ("/build/\n# logs\n", ["build", "build/a/b"], ["builder", "logs", "a/build"]),
        ("*/temp?\n[a-c].txt", ["x/tempa", "b.txt"], ["tempa", "x/y/tempa", "d.txt"]),
        ("*\n!src\nsrc/secret", ["other", "src/secret/key"], ["src/main.c"]),
        ("src/flag\n!src", ["src/flag"], ["src/main.c"]),
        ("**.c\nsrc/**.h\nlib/**", ["a.c", "b/a.c", "src/b/.h", "lib/a/b"], ["src/a.h", "lib"]),
    ],
)
def test_dockerignore_means_what_it_does_to_docker(rules, ignored, kept):
    assert [name for name in ignored + kept if name in Ignored(rules, "rules")] == ignored


def test_a_context_travels_without_what_is_ignored_or_linked_from_outside(tmp_path):
    context = tmp_path / "context"
    (context / "data/deep").mkdir(parents=True)
    (tmp_path / "outside").write_text("outside")
    (context / "link").symlink_to(tmp_path / "outside")
    odd = os.fsdecode(b"a \xff" + b"b" * 200)
    for name in (".env", "data/drop", "data/deep/keep", odd):
        (context / name).write_text("text")
    (context / ".dockerignore").write_bytes(b"\xef\xbb\xbf.env\r\n.dockerignore\r\ndata\r\n!data/deep/keep\r\n")
    os.mkfifo(context / "pipe")
    packed = b"".join(pack_context(context, list_context(context, context / "Dockerfile", 1000), "c"))
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        assert sorted(archive.getnames()) == [
            "c",
            f"c/{odd}",
            "c/data",
            "c/data/deep",
            "c/data/deep/keep",
            "c/link",
            "c/pipe",
        ]
        assert archive.extractfile(f"c/{odd}").read() == b"text"
        assert archive.getmember("c/link").issym()
    with pytest.raises(InputError, match="holds more than 5 B"):
        list_context(context, context / "Dockerfile", 5)


def test_a_contexts_digest_follows_content_and_mode_but_not_time(tmp_path):
    def digest():
        return context_digest(tmp_path, tuple(list_context(tmp_path, tmp_path / "Dockerfile", 1000)))

    (file := tmp_path / "file").write_text("1")
    first = digest()
    os.utime(file, (5, 5))
    assert digest() == first
    file.chmod(0o755)
    second = digest()
    file.write_text("2")
    assert len({first, second, digest()}) == 3


def test_every_dockerfile_of_inspect_evals_is_read():
    package = Path(importlib.util.find_spec("inspect_evals").origin).parent
    found = {path: needs(read_text(path)).bases for path in package.rglob("Dockerfile")}
    assert len(found) > 100 and all(found.values())
    assert found[package / "threecb/task_configs/python_repl_factorial10/Dockerfile"] == ["debian:stable"]
