import contextlib
import importlib.util
import io
import json
import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade.errors import InputError
from stockade.inputs.dockerfile.context import context_digest, is_ignored, list_context, pack_context, read_rules
from stockade.inputs.dockerfile.rewrite import read_recipe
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


def recipe(text, target=None, **args):
    return read_recipe(text, "Dockerfile", args, target)


def test_only_the_images_that_the_target_needs_are_named():
    assert recipe(STAGES).bases == ["busybox:latest", "helper:1", "debian:12"]
    assert recipe(STAGES, "FIRST", TAG="13").bases == ["debian:13"]
    assert recipe(STAGES).text.splitlines()[2:] == [
        "FROM localhost/base-2 AS first",
        "RUN echo one     two",
        "FROM scratch",
        "FROM localhost/base-0 AS third",
        "COPY --from=first /a /a",
        "RUN --mount=type=bind,from=localhost/base-1,target=/h ls",
    ]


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
    assert recipe(read_text(path)) == recipe(STAGES)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    (path := tmp_path / "Dockerfile").write_text(f"# café\n{STAGES}", encoding=encoding)
    with pytest.raises(InputError, match="not UTF-8"):
        read_text(path)


def test_here_documents_become_what_any_buildah_reads():
    made = recipe(
        'FROM a\nSHELL ["/bin/bash", "-ec"]\nRUN <<-END\n\t# kept\n\tFROM b\n\tEND\n'
        "RUN cat <<'A' >/a\n$x\nA\nRUN echo '<<B' $((1<<2))\nCOPY <<'C' /c\n$y\nC\n"
    )
    *_, script, command, plain, copy = made.text.splitlines()
    assert json.loads(script[4:]) == ["/bin/bash", "-ec", "# kept\nFROM b\n"]
    assert json.loads(command[4:])[-1] == "cat <<'A' >/a\n$x\nA"
    assert plain == "RUN echo '<<B' $((1<<2))"
    assert made.files == {copy.split()[1]: b"$y\n"}
    assert made.bases == ["a:latest"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no FROM line"),
        ("RUN x\nFROM a", "line 1: only ARG"),
        ("FROM a\nRUN x\n  && y", "line 3: '&&' is not"),
        ("FROM $UNSET", "line 1: '' is not an image name"),
        ("FROM dir:/etc", "not an image name"),
        ("FROM --platform=linux/s390x a", "cannot be built on this"),
        ("FROM a\nRUN --network=host x", "would open the build's jail"),
        ("FROM a\nRUN --security=insecure x", "would open the build's jail"),
        ("FROM a\nRUN --mount=type=secret,id=k x", "no secrets"),
        ("FROM a\nRUN <<END\nx", "never ends"),
        ("FROM a\nCOPY <<END /a\n$x\nEND", "not expanded"),
        ("FROM a\nADD https://example.test/a.git#main /a", "git repository"),
        ("FROM a AS one\nCOPY --from=one /a /a", "before it is made"),
    ],
)
def test_what_cannot_be_built_is_refused_by_line(text, cause):
    with pytest.raises(InputError, match=cause):
        recipe(text)


@given(
    st.lists(
        st.sampled_from(
            [*"\n\n  \\#'\"${}:-=0a[]", "FROM ", " AS ", "ARG ", "RUN ", "COPY ", "SHELL ", "<<a", "--from="]
        )
    )
)
def test_any_text_is_read_or_refused(pieces):
    with contextlib.suppress(InputError):
        assert recipe("FROM a\n" + "".join(pieces)).text.startswith("FROM ")


@pytest.mark.parametrize(
    ("rules", "ignored", "kept"),
    [
        ("*.md\n!README.md", ["a.md"], ["README.md", "docs/a.md", "a.MD"]),
        ("**/*.pyc", ["a.pyc", "a/b/c.pyc"], ["a.pycx"]),
        ("/build/\n# logs\n", ["build", "build/a/b"], ["builder", "logs", "a/build"]),
        ("*/temp?\n[a-c].txt", ["x/tempa", "b.txt"], ["tempa", "x/y/tempa", "d.txt"]),
        ("*\n!src\nsrc/secret", ["other", "src/secret/key"], ["src/main.c"]),
    ],
)
def test_dockerignore_means_what_it_does_to_docker(rules, ignored, kept):
    assert [name for name in ignored + kept if is_ignored(name, read_rules(rules, "rules"))] == ignored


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
    packed = b"".join(pack_context(context, list_context(context, context / "Dockerfile", 1000), {}))
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        assert sorted(archive.getnames()) == [odd, "data/deep/keep", "link"]
        assert archive.extractfile(odd).read() == b"text"
        assert archive.getmember("link").issym()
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
    found = {path: recipe(read_text(path)).bases for path in package.rglob("Dockerfile")}
    assert len(found) > 100 and all(found.values())
    assert found[package / "threecb/task_configs/python_repl_factorial10/Dockerfile"] == ["debian:stable"]
