"""The Dockerfile reference, feature by feature. Each case is built on the image `tiny`, in a context of `fill`."""

import io
import os
import struct
import tarfile
from pathlib import Path

ARGS = {"GIVEN": "from the caller", "HTTP_PROXY": "http://proxy.example.test"}

CASES = {
    "arguments": r"""
ARG BASE=tiny:latest
ARG RELEASE=1.2.3
FROM --platform=$BUILDPLATFORM ${BASE} AS base
ARG INHERITED=parent
ENV SHADOW=from-env
FROM base AS for-linux
FROM for-${TARGETOS}
RUN echo "[$RELEASE] [$INHERITED] [$GIVEN] [$HTTP_PROXY]" >/undeclared
ARG RELEASE GIVEN=default SHADOW=from-arg
ARG TARGETOS
RUN echo "$RELEASE $GIVEN $SHADOW $TARGETOS" >/declared
ENV GIVEN=later-env
RUN echo $GIVEN >/later
""",
    "expansion": r"""
ARG NAME=tiny-and-more
FROM ${NAME%%-*}
ENV A=one B="two words" C=a\ b EMPTY=
ENV A=changed D=$A E=${UNSET:-fallback} F=${A:+set} G=\$A H='$A' I=${EMPTY-kept} J=${B#two} K=${B/o/0}
ENV OLD style with spaces
LABEL "a.b"="$A" multi="x \
y"
WORKDIR /${A}
WORKDIR sub/../deep
COPY ${MISSING:-plain} ./${E}
RUN ["/bin/sh", "-c", "echo $PWD $K >where"]
""",
    "here-documents": r"""
FROM tiny
ARG WHO=world
RUN cat <<EOF >/redirect && cat >/quoted <<'B'
hello $WHO
FROM not-an-image
EOF
$WHO \n
B
RUN <<-EOF
#!/bin/bash
	declare -a x=(a b); echo ${#x[@]} >/shebang
EOF
COPY <<EOF /expanded
$WHO \$WHO ${UNSET:-none}
EOF
COPY --chmod=755 <<"ONE" <<-TWO /scripts/
echo "$1"
ONE
		indented $WHO
	TWO
COPY . /app
""",
    "copy": r"""
FROM tiny
COPY plain folder /merged/
COPY --chown=agent:1000 --chmod=640 *.txt /owned/deep/
COPY --chown=7 folder /numbered
COPY ["with space.txt", "link", "/json/"]
COPY folder/up ../plain /resolved/
COPY --link folder /linked
COPY --link --chown=5:6 plain /linked/again
RUN cat /linked/again >/read-after-link
COPY --from=tiny /etc/passwd /from-image
USER agent
WORKDIR /made/by/agent
COPY plain .
""",
    "add": r"""
FROM tiny
ADD bundle.tar /plain/
ADD bundle.tar.gz /gzip
ADD bundle.tar.xz /xz
ADD plain folder /files/
COPY bundle.tar /kept/
""",
    "dockerignore": r"""
FROM tiny
COPY . /all
RUN --mount=target=/context ls -A /context /context/logs >/listed
""",
    "stages": r"""
FROM tiny AS First
RUN echo one >/one && chown 1000:1000 /one && chmod 4755 /one && ln /one /hard
FROM never-pulled AS unused
FROM scratch AS files
COPY --from=0 /one /hard /bin/sh /got/
FROM first
COPY --from=files / /files/
COPY --from=FIRST /one /again
""",
    "scratch": r"""
FROM scratch
COPY plain /
CMD ["/plain"]
""",
    "mounts": r"""
FROM tiny AS source
RUN echo made >/made
FROM tiny
RUN --mount=type=cache,target=/var/cached,id=one,uid=5,mode=0750 echo cached >/var/cached/f; ls -lnd /var/cached \
    | cut -d ' ' -f 1,3 >/cache-mode
RUN --mount=type=cache,target=/other,id=one,uid=5,mode=0750,sharing=locked cat /other/f >/from-cache
RUN --mount=type=bind,source=plain,target=/in --mount=from=source,target=/stage --mount=type=tmpfs,target=/memory \
    cat /in /stage/made >/bound; echo lost >/memory/f; (echo x >/stage/x) 2>/dev/null || echo read-only >>/bound
RUN --mount=from=source,target=/stage,rw --mount=type=secret,id=absent echo x >/stage/x; ls /run/secrets >/secrets; true
RUN --network=none cut -s -d : -f 1 /proc/net/dev >/links
""",
    "files": r"""
FROM tiny
RUN mkdir -p /d/old /gone/deep /tmp && chmod 1777 /tmp && echo 1 >/d/old/f && echo 2 >/gone/deep/f && echo t >/tmp/t \
    && mkdir /moved && echo m >/moved/f && ln -s nowhere /dangling && mkfifo /pipe && ln /tmp/t /t-link
RUN rm -r /d /gone /bin/sleep && mkdir -m 2750 /d && echo new >/d/f && mv /moved /renamed && chown -h 3:4 /dangling \
    && cat /bin/id >/capable && chmod 755 /capable && setcap cap_net_bind_service,cap_net_raw+ep /capable \
    && cat /bin/id >/setuid && chmod 4755 /setuid && cat /bin/cat >/reader && chmod 755 /reader \
    && setcap cap_dac_override+ep /reader && echo private >/private && chmod 600 /private
COPY --from=tiny /bin/id /copied
USER 1000:2000
RUN { id -u; id -G; /setuid -u; /reader /private; echo $HOME; umask; } >/tmp/as-agent; echo to-the-log >/dev/stderr
""",
    "attributes": r"""
FROM tiny
COPY marked /marked
RUN mkdir -m 1777 /out && cp -a /marked/listed /copied && mkfifo -m 640 /pipe && chown 3:4 /pipe \
    && cp -a /marked/listed /overwritten && echo x >/later && mkdir /later-folder \
    && cat /bin/id >/cleared && setcap cap_net_raw+ep /cleared && chown 0:0 /cleared
RUN echo through >/pipe & cat /pipe >/out/piped; cp --attributes-only --preserve=xattr /marked/noted /later \
    && cp --attributes-only --preserve=mode /later /overwritten && cp -a /marked/. /later-folder \
    && cp -a /copied /masked && chmod g-r /masked
USER 1000:1000
RUN cat /copied /marked/listed >/out/allowed; cat /masked 2>/dev/null || echo refused >/out/masked
USER 1001:0
RUN cat /copied 2>/dev/null || echo refused >/out/group
""",
    "named-contexts": r"""
FROM never-pulled AS replaced
FROM base
COPY --from=folder . /folder
COPY --from=replaced . /replaced
COPY --from=whole logs *.md /whole/
RUN --mount=from=folder,target=/in cat /in/inner >/mounted
""",
    "surroundings": r"""
FROM tiny
RUN { echo $HOSTNAME $$ $HOME $PATH $PWD; cat /etc/hosts; ls /dev/null /dev/urandom /dev/pts/ptmx; cat; } >/seen
RUN echo shared >/dev/shm/f; (echo x >>/etc/hosts) 2>/dev/null || echo read-only >/hosts; sleep 600 &
RUN ls -A /dev/shm >/memory; mkdir -p /run/kept /var/tmp && echo 1 >/run/kept/f && echo 2 >/var/tmp/f
USER 1000:1000
WORKDIR /owned
RUN echo $HOME >home
""",
    "settings": r"""
# syntax=docker/dockerfile:1
# escape=`
FROM tiny AS parent
ONBUILD COPY plain /triggered
ONBUILD ENV FIRED=yes
CMD ["inherited"]
FROM parent
MAINTAINER someone
SHELL ["/bin/bash", "-ec"]
RUN [[ $FIRED == y* ]] `
    # a comment between lines
    && echo 'a\b' >/shell
ENTRYPOINT exec thing
EXPOSE 80 53/udp 8000-8002
VOLUME /data ["/odd"]
RUN mkdir -p /data && echo kept >/data/f
STOPSIGNAL SIGINT
HEALTHCHECK --interval=2s --timeout=1m --start-period=3s --retries=5 CMD id
USER agent
ONBUILD RUN echo later
""",
}

IGNORED = """\
# a comment
logs
!logs/deep/kept.log
**/*.key
/secret?
*.md
!READ*.md
README-private.md
[x-z].txt
  padded
bundle.*
Dockerfile
"""


def fill(context: Path) -> None:
    names = ["plain", "a.txt", "y.txt", "with space.txt", ".hidden", "folder/inner", "folder/sub/a.key", "padded"]
    names += ["logs/a.log", "logs/deep/kept.log", "secret1", "folder/secret1", "a.md", "README.md", "README-private.md"]
    for name in names:
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).write_text(f"{name}\n")
    (context / ".dockerignore").write_text(IGNORED)
    for path in context.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    (context / "logs").chmod(0o711)
    (context / "folder/inner").chmod(0o4711)
    os.chown(context / "a.txt", 12, 34)
    os.link(context / "folder/inner", context / "folder/same")
    os.mkfifo(context / "folder/pipe", 0o600)
    (context / "folder/empty").mkdir(0o700)
    (context / "link").symlink_to("plain")
    (context / "folder/up").symlink_to("../../a.txt")


def add_marked_files(context: Path) -> None:
    """`listed` can be read by its owner and by the user 1000, but not by its group."""
    (folder := context / "marked").mkdir()
    for name in ("noted", "listed"):
        (folder / name).write_text(f"{name}\n")
        (folder / name).chmod(0o644)
    folder.chmod(0o755)
    os.setxattr(folder, "user.kind", b"folder")
    os.setxattr(folder / "noted", "user.note", b"\xff\0bytes")
    entries = [(0x01, 6, -1), (0x02, 4, 1000), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    access_list = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(folder / "listed", "system.posix_acl_access", access_list)


def named_contexts(case: str, context: Path) -> dict[str, Path | str]:
    named = {"base": "tiny", "folder": context / "folder", "replaced": context / "logs", "whole": context}
    return named if case == "named-contexts" else {}


def add_bundles(context: Path) -> None:
    """The case `add` has an ignore file of its own, which Docker takes in place of the context's."""
    (context / "Dockerfile.dockerignore").write_text("folder/sub\n")
    for compression in ("", "gz", "xz"):
        with tarfile.open(context / f"bundle.tar.{compression}".rstrip("."), f"w:{compression}") as bundle:
            header = tarfile.TarInfo("packed/file")
            header.size, header.uid, header.mode = 6, 42, 0o600
            bundle.addfile(header, io.BytesIO(b"packed"))
    (context / "bundle.tar").chmod(0o644)
