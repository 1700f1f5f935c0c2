"""`stockade image`: stock the store. Starting is much of a rebuild's time, so what `build` can spare loads late."""

import contextlib
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import anyio
import typer

from stockade.cli._output import BAD_INPUT, JsonFlag, PolicyFlag, complain, print_json
from stockade.client.warden import ask, ask_now
from stockade.errors import InputError
from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.images.downloads import clear_abandoned
from stockade.inputs.images.pull import import_image, pull_image
from stockade.spec.cell.cell import DEFAULT_IMAGE
from stockade.spec.document import parse
from stockade.spec.plan.loading import load_policy
from stockade.spec.quantities import show_size
from stockade.spec.task_arguments import task_argument
from stockade.spec.text import printable
from stockade.wire.images import AliasImage, ListImages, PruneImages, RemoveImage, ResolveImage, StoredImage

command = typer.Typer(help="Pull, build, import, alias and prune images.")


def _stock(job: Callable[[], Awaitable[StoredImage]], as_json: bool) -> None:
    image = anyio.run(job)
    if as_json:
        print_json(image.model_dump(mode="json", exclude={"has_triggers"}))  # which only the builder needs
        return
    print(f"{image.reference}  {image.digest}  {show_size(image.size_bytes)}")
    for asked, used in image.substitutions.items():
        print(f"  with {used} in place of {asked}")


@command.command()
def pull(reference: str, policy: PolicyFlag = None, as_json: JsonFlag = False) -> None:
    """Fetch an image from its registry, with the credentials of `docker login` or `skopeo login`."""
    _stock(lambda: pull_image(reference, policy=load_policy(policy)), as_json)


@command.command("import")
def import_(
    name: str,
    source: Annotated[
        str, typer.Argument(help="A root directory, a tar of one, an OCI or Docker archive, or docker-daemon:IMAGE.")
    ],
    policy: PolicyFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Store an image from files or from a Docker daemon."""
    _stock(lambda: import_image(name, source, policy=load_policy(policy)), as_json)


@command.command()
def build(
    context: Annotated[Path, typer.Argument(help="The folder that COPY reads from.")] = Path(),
    file: Annotated[Path | None, typer.Option("--file", "-f", help="Default: Dockerfile in the context.")] = None,
    name: Annotated[str | None, typer.Option("--tag", "-t", help="A name for the result.")] = None,
    build_arg: Annotated[list[str] | None, typer.Option(help="NAME=VALUE for an ARG. Repeat it.")] = None,
    target: Annotated[str | None, typer.Option(help="The stage to build. Default: the last.")] = None,
    cache: Annotated[bool, typer.Option(help="Reuse an earlier build of the same inputs.")] = True,
    policy: PolicyFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Build a Dockerfile in a jail, under the policy's `build` section."""
    if malformed := [pair for pair in build_arg or [] if "=" not in pair]:
        raise InputError(f"--build-arg {malformed[0]} has no value.", f"Write --build-arg {malformed[0]}=VALUE.")

    async def job() -> StoredImage:
        reference = await build_image(
            context,
            file.absolute() if file else Path("Dockerfile"),
            args=dict(pair.split("=", 1) for pair in build_arg or []),
            target=target,
            policy=load_policy(policy),
            name=name,
            cache=cache,
            verbose=True,
        )
        return await ask(ResolveImage(reference=name or reference))

    _stock(job, as_json)


@command.command()
def default(
    name: Annotated[str, typer.Option(help="Store it under another name.")] = DEFAULT_IMAGE,
    package: Annotated[list[str] | None, typer.Option(help="Add packages. Repeat it, or use commas.")] = None,
    policy: PolicyFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a Debian image from packages, with no registry."""
    from stockade.inputs.images.default import make_default_image

    packages = " ".join(package or []).replace(",", " ").split()
    _stock(lambda: make_default_image(name, packages, policy=load_policy(policy)), as_json)


@command.command()
def stock(
    target: Annotated[str, typer.Argument(help="A plan, a compose file, or a task as `inspect eval` takes it.")],
    task_arg: Annotated[list[str] | None, typer.Option("-T", help="NAME=VALUE for the task. Repeat it.")] = None,
    policy: PolicyFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Pull and build every image that the samples of a plan or a task will need."""
    from stockade.programme.plans.images import stock_images

    with contextlib.redirect_stdout(sys.stderr):  # a task may print as it loads
        done = stock_images(target, dict(map(task_argument, task_arg or [])), policy)
    if as_json:
        failures = [{"problem": problem, "samples": samples} for problem, samples in done.failures.items()]
        print_json({"images": dict(sorted(done.images.items())), "failures": failures})
    else:
        for reference, digest in sorted(done.images.items()):
            print(printable(f"{reference}  {digest}"))
        for problem, samples in done.failures.items():
            more = f" and {len(samples) - 5} more" if len(samples) > 5 else ""
            complain(f"For {', '.join(samples[:5])}{more}: {problem}" if samples else problem)
    if done.failures:
        raise typer.Exit(BAD_INPUT)


@command.command()
def alias(
    name: Annotated[str, typer.Argument(help="What tasks ask for. NAME:* covers every tag and digest.")],
    target: Annotated[str, typer.Argument(help="What they get.")],
    as_json: JsonFlag = False,
) -> None:
    """Put one image in another's place, in `image:` and in FROM. Each sample's log records it."""
    made = ask_now(AliasImage(name=name, target=target))
    if as_json:
        print_json(made.as_json())
        return
    for pattern, final in made.aliases.items():
        print(f"{pattern} now means {final}")


@command.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """Show the stored images and the aliases."""
    from stockade.report.terminal import console, table

    held = ask_now(ListImages())
    if as_json:
        print_json(held.as_json())
        return
    rows = [
        (
            image.reference,
            image.digest[:19],
            show_size(image.own_bytes),
            show_size(image.shared_bytes),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(image.last_used)),
            image.origin,
        )
        for image in held.images
    ]
    heads = "Image", "Digest", "Own", "Shared", "Last used", "From"
    console().print(table(heads, rows) if rows else "No images are stored.")
    if held.aliases:
        console().print(table(("Alias", "Means"), held.aliases.items()))
    for problem in held.unreadable:
        print(printable(f"Left out: {problem}"))


@command.command()
def remove(names: list[str], as_json: JsonFlag = False) -> None:
    """Remove aliases or images. A running cell keeps its image until it ends."""
    removed = {}
    for name in names:
        removed[name] = ask_now(RemoveImage(reference=name)).removed
        if not as_json:
            print(f"Removed the {removed[name]} {printable(name)}")
    if as_json:
        print_json({"removed": removed})


@command.command()
def prune(
    unused_for: Annotated[str | None, typer.Option(help="Remove what has been unused for this long, as 30d.")] = None,
    keep: Annotated[str | None, typer.Option(help="Remove the least lately used down to this size, as 50GiB.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove images by age or size, and any layer that no image has. Images in use and aliases' targets stay."""
    done = ask_now(parse(PruneImages, {"unused_for": unused_for, "keep": keep, "dry_run": dry_run}, "the options"))
    if not dry_run:
        clear_abandoned()
    if as_json:
        print_json(done.as_json())
        return
    for name in done.removed:
        print(f"{'Would remove' if dry_run else 'Removed'} {name}")
    print(f"{show_size(done.freed_bytes)} {'would be ' * dry_run}freed, leaving {show_size(done.kept_bytes)}.")
