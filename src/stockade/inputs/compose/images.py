"""Gets a project's images into the store."""

from stockade.errors import InputError
from stockade.inputs.compose.project import INSPECT_IMAGE, Project
from stockade.inputs.compose.sources import located
from stockade.inputs.dockerfile.build import build_image
from stockade.inputs.images.pull import ensure_image
from stockade.spec.cell.cell import CellSpec, Service
from stockade.spec.cell.image import canonical
from stockade.spec.policy.policy import Policy


async def stock(project: Project, policy: Policy) -> CellSpec:
    """Pull and build what is missing, and return the cell's description with its real images."""
    services = {service.name: service for service in project.spec.services}
    for name, makers in project.suppliers.items():
        built = {image: services[maker].image for image, maker in makers.items()}
        with located(f"{project.source}, service `{name}`"):
            image = await _image(services[name], built, project, policy)
        services[name] = services[name].model_copy(update={"image": image})
    return project.spec.model_copy(update={"services": tuple(services.values())})


async def _image(service: Service, built: dict[str, str], project: Project, policy: Policy) -> str:
    """A name that the project builds is never stored, or tasks that chose the same one would get each other's."""
    if service.name in project.per_sample:
        return service.image
    if build := project.builds.get(service.name):
        return await build_image(
            build.context, build.dockerfile, args=build.args, target=build.target, policy=policy, built=built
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
