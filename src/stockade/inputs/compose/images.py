"""Gets a project's images into the store."""

import anyio

from stockade.errors import InputError
from stockade.inputs.compose.project import INSPECT_IMAGE, Project
from stockade.inputs.compose.sources import located
from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.images.pull import ensure_image
from stockade.spec.cell.cell import CellSpec, Service
from stockade.spec.cell.image import canonical
from stockade.spec.policy.microvm import MICROVM_ISOLATIONS
from stockade.spec.policy.policy import Policy

_SERVICES_AT_ONCE = 4  # each build may use all of `build.budgets.memory`


async def stock(project: Project, policy: Policy) -> CellSpec:
    """Pull and build what is missing, side by side, and return the cell's description with its real images."""
    services = {service.name: service for service in project.spec.services}
    stocked, turns = {name: anyio.Event() for name in services}, anyio.Semaphore(_SERVICES_AT_ONCE)
    policy = _as_contained_as_the_cell(policy, project)

    async def stock_one(name: str, makers: dict[str, str]) -> None:
        for maker in makers.values():
            await stocked[maker].wait()
        built = {image: services[maker].image for image, maker in makers.items()}
        with located(f"{project.source}, service `{name}`"):
            async with turns:
                image = await _image(services[name], built, project, policy)
        services[name] = services[name].model_copy(update={"image": image})
        stocked[name].set()

    try:
        async with anyio.create_task_group() as group:
            for name, makers in project.suppliers.items():
                group.start_soon(stock_one, name, makers)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return project.spec.model_copy(update={"services": tuple(services.values())})


def _as_contained_as_the_cell(policy: Policy, project: Project) -> Policy:
    """An override may give this task's cells a microVM that the policy's `isolation` does not."""
    in_microvm = [isolation for isolation in project.isolations if isolation in MICROVM_ISOLATIONS]
    return policy.model_copy(update={"isolation": in_microvm[0]}) if in_microvm else policy


async def _image(service: Service, built: dict[str, str], project: Project, policy: Policy) -> str:
    """A name that the project builds is never stored, or tasks that chose the same one would get each other's."""
    if service.name in project.per_sample:
        return service.image
    if build := project.builds.get(service.name):
        return await build_image(
            build.context,
            build.dockerfile,
            args=build.args,
            target=build.target,
            policy=policy,
            built=built,
            contexts=build.contexts,
            service=service.name,
        )
    if built:
        return built[canonical(service.image)]
    if project.generic:
        try:
            await ensure_image(INSPECT_IMAGE, pull=False, policy=policy)
            return INSPECT_IMAGE
        except InputError:
            pass
    await ensure_image(service.image, pull=service.image not in project.local_images, policy=policy)
    return service.image
