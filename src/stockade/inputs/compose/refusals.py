"""Compose keys that Stockade knows and does not honour, each with the way round it."""

_COPY = "Bind the file read-only under `volumes`, and it is copied in."
_DNS = "Remove it. A cell's gateway answers DNS; use `extra_hosts` for fixed names."
_BUDGETS = "Remove it, and use `cpus`, `mem_limit`, `pids_limit` or the policy's `budgets`."
_GPU = "Remove it. A cell has no GPU."
_HOOK = "Do that work in the service's `command`, or in the sample's `setup` script."
_OWN = "Remove it. Each cell makes its own, and shares it with nothing."

SERVICE = {
    "container_name": "Remove it, as Inspect also demands. Other services reach this one by its service name.",
    "links": "Use `depends_on`, and `aliases` under the service's `networks`.",
    "volumes_from": "Mount the same named volume in both services.",
    "sysctls": "Remove it. A cell's kernel settings are fixed.",
    "group_add": "Add the user to the group in the image.",
    "domainname": "Put the full name in `hostname`.",
    "mac_address": "Remove it, and reach the service by name or by `ipv4_address`.",
    "scale": "List each copy as a service of its own.",
    "storage_opt": "Use `budgets.disk` in the policy.",
    **dict.fromkeys(("secrets", "configs"), _COPY),
    **dict.fromkeys(("dns", "dns_search", "dns_opt"), _DNS),
    **dict.fromkeys(("post_start", "pre_stop"), _HOOK),
    **dict.fromkeys(("gpus", "device_cgroup_rules"), _GPU),
    **dict.fromkeys(("userns_mode", "cgroup_parent", "external_links", "use_api_socket"), _OWN),
    **dict.fromkeys(("cpuset", "cpu_shares", "cpu_quota", "cpu_period", "cpu_count", "cpu_percent"), _BUDGETS),
    **dict.fromkeys(("blkio_config", "oom_kill_disable", "oom_score_adj", "mem_swappiness"), _BUDGETS),
}
FILE = dict.fromkeys(("secrets", "configs"), _COPY)
BUILD = {
    "additional_contexts": "Move those files into the one `context`.",
    "network": "Remove it. The policy decides what a build can reach.",
    **dict.fromkeys(
        ("ssh", "secrets", "privileged", "entitlements"),
        "Builds are confined and get no credentials. Build it elsewhere, then use `stockade image import`.",
    ),
}
DEPLOY = {"replicas": SERVICE["scale"], "restart_policy": "Use the service's `restart`."}
RESERVATIONS = {"devices": _GPU}
RESOURCE = dict.fromkeys(("external", "driver_opts"), _OWN)
