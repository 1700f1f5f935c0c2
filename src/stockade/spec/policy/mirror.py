"""The package mirror: which one a policy grants, where its files lie, and how a guest's pip and apt find it."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, StringConstraints, model_validator

from stockade.errors import InputError
from stockade.spec.document import Frozen
from stockade.spec.home import Home

MirrorName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9_-]{0,62}$")]

HOST = "mirror.stockade.internal"
# apt asks for these at every update and does without them, so their absence is not a miss.
EXPECTED_ABSENT = frozenset({"/debian/InRelease", "/debian/Release.gpg"})

GUEST_ENVIRONMENT = {
    "PIP_INDEX_URL": f"http://{HOST}/simple/",
    "PIP_TRUSTED_HOST": HOST,
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "UV_DEFAULT_INDEX": f"http://{HOST}/simple/",
}
GUEST_FILES = {
    # sudo and su drop the environment.
    "/etc/xdg/pip/pip.conf": f"[global]\nindex-url = http://{HOST}/simple/\ntrusted-host = {HOST}\n",
    "/etc/apt/stockade-mirror.list": f"deb [trusted=yes] http://{HOST}/debian/ /\n",
    "/etc/apt/apt.conf.d/99stockade-mirror": (
        'Dir::Etc::SourceList "/etc/apt/stockade-mirror.list";\n'
        'Dir::Etc::SourceParts "/dev/null";\n'
        'APT::Install-Recommends "false";\n'
        'Acquire::Languages "none";\n'
    ),
}


def mirrors_folder(home: Home) -> Path:
    return home.path / "mirrors"


class Mirror(Frozen):
    """`mirror: NAME` is short for `mirror: {name: NAME}`."""

    name: MirrorName = Field(description="A name that was given to `stockade mirror stock`.")
    install_scripts: bool = Field(
        default=False, description="Also serve source distributions, whose setup code runs when pip installs them."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    def folder(self, home: Home) -> Path:
        """The tree that the gateway serves at HOST. It holds only folders and regular files."""
        folder = mirrors_folder(home) / self.name / ("all" if self.install_scripts else "wheels")
        if not folder.is_dir():
            raise InputError(
                f"The policy names the mirror `{self.name}`, which has not been stocked.",
                f"Run `stockade mirror stock {self.name} --python NAME==VERSION --debian NAME`.",
            )
        return folder
