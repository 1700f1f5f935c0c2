"""A real cluster of two nodes in namespaces of its own, with the chart installed.

    sudo .venv/bin/python -m tests.cluster.kubernetes

This machine's sysctls, links, routes and files are left as they are. Killing the cluster's first process ends it all.
"""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from stockade.engine.cgroups import Cgroup
from stockade.spec.home import Home
from tests.cluster import programs
from tests.cluster.programs import DEBIAN, IMAGE, PAUSE_IMAGE, PREFIX
from tests.wardens import lend_tools, wait_until

ADDRESS, PORT, DELAYED_PORT, ROUND_TRIP_S = "10.88.0.1", 6443, 6450, 0.05
NAMESPACE, NODES, NODE_MEMORY = "stockade", ("node-a", "node-b"), 4 << 30
CHART = Path(__file__).parents[2] / "deploy/chart"
_CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "systemd", "pids")
_PATIENCE_S = 300


class Namespaces:
    """What `guards.sh` makes. Whatever is started in them ends with them, and they end with this process."""

    def __init__(self, prefix, *arguments):
        argv = ["unshare", "--net", "--mount", "--uts", "--ipc", "--cgroup", "--pid", "--kill-child", "--mount-proc"]
        self._environment = {"PATH": programs.PATH, "CONTROLLERS": " ".join(_CONTROLLERS)}
        self._logs = Path(*arguments)
        argv = ["setpriv", "--pdeathsig", "KILL", *prefix, *argv, "sh", Path(__file__).with_name("guards.sh")]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._started = [subprocess.Popen([*argv, *arguments], **streams, env=self._environment)]
        with self._started[0].stdout as said:
            assert (line := said.readline()) == b"ready\n", line
        self.pid = self._started[0].pid
        while Path(f"/proc/{self.pid}/comm").read_text() != "sh\n":
            self.pid = int(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()[0])
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--ipc", "--cgroup", "--pid"]

    def run(self, *argv, join=(), **options):
        return subprocess.run([*join, *self.enter, *argv], check=True, env=self._environment, **options)

    def start(self, *argv, join=()):
        with (self._logs / f"{Path(argv[0]).name}.log").open("ab") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": self._environment}
            self._started.append(subprocess.Popen([*join, *self.enter, *map(str, argv)], **options))

    def end(self):
        if self._started[0].poll() is None:
            os.kill(self.pid, signal.SIGKILL)
        for process in self._started:
            process.wait(_PATIENCE_S)


def _own_cgroups(*names):
    """Below the caller's, so that whatever limits it limits the cluster."""
    lines = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    mine = {name.removeprefix("name="): path for names_, path in lines.items() for name in names_.split(",")}
    return [Path("/sys/fs/cgroup", name, mine[name].lstrip("/"), *names) for name in _CONTROLLERS]


def _joining(*names):
    """The start of a command line, which moves it into those cgroups."""
    for folder in (folders := _own_cgroups(*names)):
        if not folder.exists():
            folder.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems") if (folder / "cpuset.cpus").exists() else ():
                (folder / name).write_text((folder.parent / name).read_text())
    return ["sh", "-c", "".join(f"echo 0 >{folder}/cgroup.procs && " for folder in folders) + 'exec "$@"', "sh"]


@dataclass
class Node:
    cluster: "Cluster"
    name: str
    number: int
    namespaces: Namespaces | None = None

    @property
    def folder(self):
        return self.cluster.folder / self.name

    @property
    def home(self):
        return Home(self.folder / "lib/stockade")

    @property
    def url(self):
        return f"{self.cluster.url}:{self.name}"

    def start(self):
        outer, join = self.cluster.namespaces, _joining(self.cluster.folder.name, self.name)
        inner = self.namespaces = Namespaces([*join, *outer.enter], self.cluster.folder, self.name)
        network, address = f"/proc/{inner.pid}/ns/net", f"10.88.0.{self.number + 1}"
        self._link = f"{self.name}-{secrets.token_hex(2)}"  # that of a killed node may linger
        self.cluster.ip(f"link add {self._link} master nodes up type veth peer eth0 netns {network}")
        inner.run("ip", "-batch", "-", input=f"address add {address}/24 dev eth0\nlink set eth0 up", text=True)
        inner.start("containerd", "--config", self.folder / "containerd.toml", join=join)
        load = ["ctr", "--connect-timeout=120s", "-n", "k8s.io", "images", "import", "-"]
        wait_until(Path(f"/proc/{inner.pid}/root/run/containerd/containerd.sock").exists, _PATIENCE_S, "containerd")
        built = self.cluster.image
        for image in (programs.pause_image(), built.read_bytes() if built else programs.lent_image()):
            inner.run(*load, input=image, stdout=subprocess.DEVNULL)
        files = f"--config={self.folder}/kubelet.json", f"--kubeconfig={self.folder}/kubeconfig"
        inner.start("kubelet", *files, f"--node-ip={address}", "--node-labels=stockade/cells=true", join=join)

    def kill(self):
        """As if its power went."""
        self.namespaces.end()

    def kill_warden(self):
        [pid] = [pid for pid, argv in self.processes().items() if "stockade.warden" in argv and "--lock" in argv]
        os.kill(pid, signal.SIGKILL)

    @contextlib.contextmanager
    def cut(self):
        """Packets are lost without a word, so no connection closes."""
        self.cluster.ip(f"link set {self._link} nomaster")
        try:
            yield
        finally:
            self.cluster.ip(f"link set {self._link} master nodes")

    def processes(self, below=""):
        found = {}
        for listing in _own_cgroups(self.cluster.folder.name, self.name)[-1].glob(f"{below}**/cgroup.procs"):
            with contextlib.suppress(OSError):
                for pid in listing.read_text().split():
                    found[int(pid)] = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
        return found

    def leftovers(self):
        """Of cells, found without Stockade's own check."""
        files = [str(path) for folder in (self.home.cells, self.home.ledger) for path in folder.glob("*")]
        return [*files, *self.processes("stockade-*/").values()]

    def lend_home(self, images_from: Home):
        lend_tools(self.home)
        for kept in filter(Path.exists, (images_from.images, images_from.path / "programs")):
            shutil.copytree(kept, self.home.path / kept.name, copy_function=os.link, symlinks=True)

    def write_files(self):
        for name in ("cni", "lib"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        addresses = {"type": "host-local", "subnet": f"10.89.{self.number}.0/24", "dataDir": "/run/cni"}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "ipam": addresses}]}
        spec = json.loads(subprocess.check_output([DEBIAN / "usr/bin/ctr", "oci", "spec"]))
        spec["mounts"] = [each for each in spec["mounts"] if each["destination"] != "/run"]
        spec["mounts"] += [
            {"destination": path, "source": path, "type": "bind", "options": ["bind", "ro"]}
            for path in (() if self.cluster.image else programs.LENT)
        ]
        del spec["process"]["rlimits"]
        pem, memory = str(self.cluster.folder / "cluster.pem"), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": pem}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "protectKernelDefaults": True,
            "makeIPTablesUtilChains": False,
            "enforceNodeAllocatable": [],
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "hairpinMode": "none",
            "resolvConf": "",
            "imageGCHighThresholdPercent": 100,
            "volumePluginDir": "/run/volume-plugins",
            "evictionHard": {"memory.available": "1Ki", "nodefs.available": "1Ki"},
            "systemReserved": {"memory": str(max(0, memory - NODE_MEMORY))},
            "localStorageCapacityIsolation": False,
            "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
            "featureGates": {"KubeletCrashLoopBackOffMax": True},
        }
        files = {"cni/pods.conflist": network, "spec.json": spec, "kubelet.json": kubelet}
        for name, content in (files | {"kubeconfig": self.cluster.kubeconfig(f"system:node:{self.name}")}).items():
            (self.folder / name).write_text(json.dumps(content))
        (self.folder / "containerd.toml").write_text(f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
            [plugins."io.containerd.grpc.v1.cri"]
            restrict_oom_score_adj = true
            disable_apparmor = true
            disable_hugetlb_controller = true
            sandbox_image = "{PAUSE_IMAGE}"
            cni = {{bin_dir = "{DEBIAN}/usr/lib/cni", conf_dir = "{self.folder}/cni"}}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            base_runtime_spec = "{self.folder}/spec.json"
        """)


class Cluster:
    """`folder/bin` holds a `kubectl` that runs the real one in the cluster's network.

    Its contexts are `test` for a user of the chart, `far` for the same a round trip further away, `operator` for an
    operator of the chart, and `admin`.
    """

    url = f"k8s://test/{NAMESPACE}"

    def __init__(self, folder: Path, names, image: Path | None):
        self.folder, self.image = folder, image
        self.nodes = {name: Node(self, name, number) for number, name in enumerate(names, 1)}
        groups = {"admin": "system:masters", "test": "users", "operator": "operators"}
        groups |= {f"system:node:{name}": "system:nodes" for name in names}
        self._tokens = {user: secrets.token_hex(16) for user in groups}
        lines = (f"{self._tokens[user]},{user},{user},{group}\n" for user, group in groups.items())
        (folder / "tokens").write_text("".join(lines))

    def kubeconfig(self, *users):
        pem = str(self.folder / "cluster.pem")
        ports = {"near": PORT, "far": DELAYED_PORT}
        contexts = {user: {"cluster": "near", "user": user} for user in users}
        contexts |= {"far": {"cluster": "far", "user": users[0]}}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": name, "cluster": {"server": f"https://{ADDRESS}:{port}", "certificate-authority": pem}}
                for name, port in ports.items()
            ],
            "users": [{"name": user, "user": {"token": self._tokens[user]}} for user in users],
            "contexts": [{"name": name, "context": context} for name, context in contexts.items()],
            "current-context": users[0],
        }

    def variables(self, state: Path):
        """For a client that has no home, no tools and no warden of its own."""
        return {
            "STOCKADE_HOST": self.url,
            "STOCKADE_HOME": str(state / "no-home"),
            "XDG_STATE_HOME": str(state),
            "KUBECONFIG": str(self.folder / "kubeconfig"),
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
        }

    def kubectl(self, *words, context="admin", check=True, **options):
        argv = [self.folder / "bin/kubectl", f"--kubeconfig={self.folder}/kubeconfig", f"--context={context}"]
        done = subprocess.run([*argv, f"-n={NAMESPACE}", *words], capture_output=True, text=True, **options)
        assert not (check and done.returncode), done.stderr
        return done

    def listed(self, kinds, *words):
        return json.loads(self.kubectl("get", kinds, *words, "-o=json").stdout)["items"]

    def leftovers(self):
        objects = [each["metadata"]["name"] for each in self.listed("pods,jobs,leases", "-l=stockade/role!=door")]
        return [*objects, *(left for node in self.nodes.values() for left in node.leftovers())]

    def ip(self, line):
        argv = ["nsenter", f"--net=/proc/{self.namespaces.pid}/ns/net", "ip", *line.split()]
        subprocess.run(argv, check=True, env={"PATH": programs.PATH})

    def start_control_plane(self, stack, controllers="*"):
        folder, pem, key = self.folder, self.folder / "cluster.pem", self.folder / "cluster.key"
        certify = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=cluster"]
        certify += ["-addext", f"subjectAltName=IP:{ADDRESS}", "-keyout", key, "-out", pem]
        subprocess.run(certify, check=True, capture_output=True)
        (folder / "kubeconfig").write_text(json.dumps(self.kubeconfig("test", "operator", "admin")))
        (folder / "admin").write_text(json.dumps(self.kubeconfig("admin")))
        stack.callback(self._remove_cgroups)
        join = _joining(folder.name)
        outer = self.namespaces = Namespaces(join, folder)
        stack.callback(outer.end)
        (folder / "bin").mkdir()
        enter = f"nsenter --net=/proc/{outer.pid}/ns/net"
        kubectl = f'env -u HTTPS_PROXY -u https_proxy {PREFIX}/bin/kubectl --cache-dir={folder}/cache "$@"'
        (folder / "bin/kubectl").write_text(f"#!/bin/sh\nexec {enter} {kubectl}\n")
        (folder / "bin/kubectl").chmod(0o755)
        outer.start("etcd", "--data-dir=/run/etcd", join=join)
        server = f"""
            --etcd-servers=http://127.0.0.1:2379 --advertise-address={ADDRESS} --service-cluster-ip-range=10.90.0.0/24
            --tls-cert-file={pem} --tls-private-key-file={key} --token-auth-file={folder}/tokens
            --service-account-issuer=https://{ADDRESS} --service-account-key-file={pem}
            --service-account-signing-key-file={key} --authorization-mode=Node,RBAC --allow-privileged
            --enable-admission-plugins=NodeRestriction --kubelet-preferred-address-types=InternalIP
            --kubelet-client-certificate={pem} --kubelet-client-key={key}
            --feature-gates=SizeBasedListCostEstimate=false
        """
        outer.start("kube-apiserver", *server.split(), join=join)
        delay = Path(__file__).parents[1] / "remote/delay.py"
        outer.start(sys.executable, delay, ADDRESS, DELAYED_PORT, PORT, ROUND_TRIP_S / 2, join=join)
        self.wait_for("the API server", lambda: not self.kubectl("get", "--raw=/readyz", check=False).returncode)
        common = f"--kubeconfig={folder}/admin", "--leader-elect=false", "--secure-port=0"
        outer.start("kube-scheduler", *common, join=join)
        own = f"--controllers={controllers}", "--flex-volume-plugin-dir=/run/volumes", "--pvclaimbinder-sync-period=2s"
        outer.start("kube-controller-manager", *common, *own, join=join)

    def install_chart(self):
        values = {"image": IMAGE, "imagePullPolicy": "Never", "setup": bool(self.image)}
        values |= {name: [{"kind": "Group", "name": name}] for name in ("users", "operators")}
        helm = ["helm", "install", "stockade", CHART, "--values=-", f"--kubeconfig={self.folder}/admin"]
        self.namespaces.run(*helm, input=json.dumps(values), text=True, stdout=subprocess.DEVNULL)

    def wait_for(self, what, condition):
        wait_until(lambda: condition() or subprocess.run(["sleep", "0.5"]).returncode, _PATIENCE_S, what)

    def wait_for_wardens(self):
        for name in self.nodes:
            self.wait_for(f"the warden of {name}", lambda name=name: self._answers(name))

    def _answers(self, name):
        pods = self.listed("pods", "-A", "-l=stockade/role=door", f"--field-selector=spec.nodeName={name}")
        if len(pods) != 2 or any(pod["status"]["phase"] != "Running" for pod in pods):
            return False
        [node] = self.listed("nodes", f"--field-selector=metadata.name={name}")
        [door] = [pod["metadata"]["name"] for pod in pods if pod["metadata"]["namespace"] == NAMESPACE]
        dial = "import socket; socket.socket(socket.AF_UNIX).connect('/run/stockade/warden.sock')"
        dialled = self.kubectl("exec", door, "--", "python3", "-Sc", dial, check=False)
        return not (dialled.returncode or node["spec"].get("taints"))

    def _remove_cgroups(self):
        for folder in _own_cgroups(self.folder.name):
            Cgroup(str(Path(*folder.parts[5:]))).destroy()


@contextlib.contextmanager
def control_plane(names=(), controllers="*", image: Path | None = None):
    """With an `image` from deploy/Dockerfile, the chart sets each node up, and nothing is lent to it."""
    programs.fetch()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stockade-cluster-", dir="/var/tmp")))
        cluster = Cluster(folder, names, image)
        cluster.start_control_plane(stack, controllers)
        cluster.install_chart()
        yield cluster


@contextlib.contextmanager
def running_cluster(images_from: Home):
    """Each node's warden starts with the images of that home."""
    with control_plane(NODES) as cluster:
        for node in cluster.nodes.values():
            node.lend_home(images_from)
            node.write_files()
            node.start()
        cluster.wait_for_wardens()
        yield cluster


if __name__ == "__main__":
    if reason := programs.why_not():
        sys.exit(f"No cluster can start here: {reason}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), running_cluster(Home.from_environment()) as running:
        for variable, value in running.variables(running.folder / "state").items():
            print(f"export {variable}={shlex.quote(value)}")
        print("# The cluster is up. Ctrl-C removes it.", flush=True)
        signal.pause()
