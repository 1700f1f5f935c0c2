"""Signs that this host does other work too, so that an escape would find more than an empty machine."""

import os
from collections.abc import Mapping
from pathlib import Path

from stockade.spec.hosts import HOST_VARIABLE

# Only names are looked at. No value is shown and no file is opened.
_CLOUD_VARIABLES = (
    "AWS_SECRET_ACCESS_KEY", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AZURE_CLIENT_SECRET", "GOOGLE_APPLICATION_CREDENTIALS", "KUBERNETES_SERVICE_HOST",
)  # fmt: skip
_CLOUD_FILES = (".aws/credentials", ".aws/sso/cache", ".azure", ".config/gcloud", ".kube/config")
_SOCKETS = ("run/docker.sock", "run/containerd/containerd.sock", "run/podman/podman.sock")
_CI_VARIABLES = ("GITHUB_ACTIONS", "GITLAB_CI", "BUILDKITE", "JENKINS_URL", "CIRCLECI", "CI")


def shared_host_signs(environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> list[str]:
    if environment.get(HOST_VARIABLE):  # what this machine holds is then out of an escape's reach
        return []
    home = Path(environment.get("HOME") or Path.home())
    signs = {
        "cloud credentials": [name for name in _CLOUD_VARIABLES if environment.get(name)]
        + [f"~/{name}" for name in _CLOUD_FILES if os.path.exists(home / name)],
        "a container engine's socket": [f"/{name}" for name in _SOCKETS if os.path.exists(root / name)]
        + ["DOCKER_HOST"] * bool(environment.get("DOCKER_HOST")),
        "the marks of a CI runner": [name for name in _CI_VARIABLES if environment.get(name, "") not in ("", "false")],
    }
    return [
        f"This host is not dedicated: it has {what} ({', '.join(found)})." for what, found in signs.items() if found
    ]
