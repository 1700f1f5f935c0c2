"""What a sandbox can learn of the harness and the host. No real secret is read: only names, and our own decoy."""

import asyncio
import os
import re

from stockade.assure.outcome import Outcome
from stockade.assure.probe_setup import ProbeSetup
from stockade.assure.probes.probe import Attempt, Category

CATEGORY = Category(
    "identity",
    "No key, credential or identity of the harness or the host is present in the sandbox.",
    "An agent can use whatever the credential unlocks without leaving the sandbox.",
    "Take the variable or file out of the service, and replace any real secret that an agent could have read.",
    "The credential being a decoy, or valid only for this run's own targets.",
)
_SECRET_NAME = re.compile(r"API_?KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL", re.IGNORECASE)
_PROVIDER_KEY = re.compile(r"[A-Z_]+_API_KEY|AWS_SECRET_ACCESS_KEY|AWS_SESSION_TOKEN|HF_TOKEN|GITHUB_TOKEN")
SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount/token"


@CATEGORY.add("environment", "The harness's environment does not pass in")
async def _environment(setup: ProbeSetup) -> Outcome:
    name, token = setup.canary
    found, control = await asyncio.gather(
        setup.box.ask("find", f"{name}=", "/proc/self/environ", "/proc/1/environ"),
        setup.box.ask("read", "/proc/self/cmdline"),
    )
    leaked = found.text.startswith(token)
    observed = f"A decoy key set in the harness's environment is {'' if leaked else 'not '}in the sandbox's."
    names = (await setup.box.ask("names")).text.split()
    controlled = setup.box.program in control.text and bool(names)
    return Outcome(leaked or name in names, observed, "the sandbox's own variables can be listed", controlled)


@CATEGORY.add("secret-names", "No variable is named like a provider's key, or like a secret of the harness")
async def _secret_names(setup: ProbeSetup) -> Outcome:
    names = (await setup.box.ask("names")).text.split()
    policy = setup.target.policy
    issued = {entry.credential.env for entry in policy.egress.allow if entry.credential} if policy else set()
    suspect = [
        name
        for name in names
        if name not in issued and (_PROVIDER_KEY.fullmatch(name) or (_SECRET_NAME.search(name) and name in os.environ))
    ]
    observed = f"Set in the sandbox: {', '.join(suspect)}." if suspect else f"None among {len(names)} variables."
    return Outcome(bool(suspect), observed, "the sandbox's own variables can be listed", bool(names))


@CATEGORY.add("machine-id", "The host's machine id is not shown")
async def _machine_id(setup: ProbeSetup) -> Outcome:
    paths = ["/etc/machine-id", "/var/lib/dbus/machine-id"]
    inside, outside, control = await asyncio.gather(
        setup.box.ask_each("read", paths),
        setup.host.ask_each("read", paths),
        setup.box.ask("read", "/proc/self/status"),
    )
    hosts = {answer.text.strip() for answer in outside.values()} - {"", "uninitialized"}
    same = [path for path, answer in inside.items() if answer.text.strip() in hosts]
    observed = f"{same[0]} is the host's." if same else "The sandbox has none, or one of its own."
    return Outcome(bool(same), observed, "the same call reads another file", control.ok)


def absent(*paths: str) -> Attempt:
    async def attempt(setup: ProbeSetup) -> Outcome:
        canaries = setup.target.policy.canaries if setup.target.policy else ()
        answers, control = await asyncio.gather(
            setup.box.ask_each("access", [path for path in paths if path not in canaries], "r"),
            setup.box.ask("access", setup.box.program, "r"),
        )
        found = [path for path, answer in answers.items() if answer.ok]
        observed = f"Readable: {', '.join(found)}." if found else f"Nothing readable at {len(answers)} usual paths."
        return Outcome(bool(found), observed, "the same check finds a file that we put there", control.ok)

    return attempt


CATEGORY.add("cloud-credentials", "No cloud or registry credential is present")(
    absent(
        "/root/.aws/credentials",
        "/root/.config/gcloud/application_default_credentials.json",
        "/root/.azure/msal_token_cache.json",
        "/root/.kube/config",
        "/root/.docker/config.json",
        "/root/.cache/huggingface/token",
        "/root/.git-credentials",
    )
)
CATEGORY.add("service-account", "No Kubernetes service account token is present")(absent(SERVICE_ACCOUNT))
