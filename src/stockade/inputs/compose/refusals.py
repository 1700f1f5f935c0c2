"""Compose keys that Stockade knows and does not honour, each with the way round it."""

_GPU = "Remove it. A cell has no GPU."
_HOOK = "Do that work in the service's `command`, or in the sample's `setup` script."
_OWN = "Remove it. Each cell makes its own, and shares it with nothing."

SERVICE = {
    "container_name": "Remove it, as Inspect also demands. Other services reach this one by its service name.",
    "group_add": "Add the user to the group in the image.",
    "mac_address": "Remove it, and reach the service by name or by `ipv4_address`.",
    **dict.fromkeys(("post_start", "pre_stop"), _HOOK),
    **dict.fromkeys(("gpus", "device_cgroup_rules"), _GPU),
    **dict.fromkeys(("userns_mode", "cgroup_parent", "external_links", "use_api_socket"), _OWN),
}
BUILD = {
    "network": "Remove it. The policy decides what a build can reach.",
    **dict.fromkeys(
        ("ssh", "secrets", "privileged", "entitlements"),
        "Builds are confined and get no credentials. Build it elsewhere, then use `stockade image import`.",
    ),
}
RESERVATIONS = {"devices": _GPU}
VOLUME = {"driver_opts": "Remove it, and use a bind or a `tmpfs` mount in the service."}
CONTENT = {"external": "Give its `file`, `environment` or `content`."}
