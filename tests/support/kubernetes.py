"""A real Kubernetes: the kubelet and containerd in the guest, the control plane on loopback."""

import json
import shutil
import subprocess

from support.conda import conda_environment
from support.guest import Guest
from support.guest_image import checkout_disk, cluster_image
from support.machine import CHECKOUT, free_port
from support.packages import package
from support.waiting import wait_until

PACKAGES = [f"kubernetes-{part}=1.34" for part in ("server", "node", "client")]
# Addresses that the guest has on `lo`, where ssh passes them on to this machine.
API, DATABASE = "10.96.0.1", "10.96.0.2"
NODE = "guest"
TOKEN = "token-of-the-tests"
FILES = "/opt/rankwatch"
PYTHON = "/usr/lib/rankwatch/bin/python3.12"
IMAGE = "localhost/rankwatch"
CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}:sandbox"
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ SystemdCgroup = true }}
"""
NETWORK = {
    "cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": "cni0", "isGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
}  # fmt: skip
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
    "cgroupDriver": "systemd", "failSwapOn": False, "resolvConf": "",
    "makeIPTablesUtilChains": False, "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": True, "volumeStatsAggPeriod": "10s",
    "runtimeRequestTimeout": "10m", "evictionHard": {"memory.available": "10Mi"},
    "authentication": {"webhook": {"enabled": False}}, "authorization": {"mode": "AlwaysAllow"},
}  # fmt: skip
CONTROLLERS = "daemonset,serviceaccount,root-ca-cert-publisher,garbagecollector"


def programs():
    return conda_environment("kubernetes", *PACKAGES, "etcd", "kubernetes-helm") / "bin"


def _client_settings(server):
    cluster = {"server": server, "insecure-skip-tls-verify": True}
    return {
        "apiVersion": "v1", "kind": "Config", "current-context": "tests",
        "clusters": [{"name": "tests", "cluster": cluster}],
        "users": [{"name": "tests", "user": {"token": TOKEN}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
    }  # fmt: skip


class Node(Guest):
    memory_mib = 4096

    def install(self):
        """It has no service: the chart brings the daemon."""
        self.run("systemctl", "mask", "--now", "systemd-oomd.socket", "systemd-oomd")

    def write(self, path, content):
        text = content if isinstance(content, str) else json.dumps(content)
        self.run("sh", "-c", 'mkdir -p "${0%/*}"; printf %s "$1" > "$0"', path, text)


class Kubernetes:
    def __init__(self, host, wheel):
        self._host, self._programs, self.port = host, programs(), free_port()
        folder = host.folder
        (folder / "ssh").mkdir()
        files = [self._programs / "kubelet", _images(folder)]
        self.node = Node(
            cluster_image(), [checkout_disk(wheel, folder, files)], "6.12", folder / "ssh"
        )
        self._settings = folder / "kubeconfig"
        self._settings.write_text(json.dumps(_client_settings(f"https://127.0.0.1:{self.port}")))

    def start(self):
        self._start_control_plane()
        node = self.node
        node.start_afresh()
        node.write("/etc/containerd/config.toml", CONTAINERD)
        node.write("/etc/cni/net.d/10-pods.conf", NETWORK)
        node.write("/etc/kubernetes/kubelet.json", KUBELET)
        node.write("/etc/kubernetes/client.json", _client_settings(f"https://{API}"))
        unmanaged = "[Match]\nName=veth* cni*\n[Link]\nUnmanaged=yes\n"
        node.write("/etc/systemd/network/10-pods.network", unmanaged)
        node.run("networkctl", "reload")
        node.shell(
            f"ip address add {API} dev lo; ip address add {DATABASE} dev lo;"
            "modprobe -a overlay bridge veth; systemctl start containerd;"
            f"ctr -n k8s.io images import --base-name {IMAGE} {FILES}/images.tar"
        )
        node.forward(f"{API}:443", self.port)
        node.run(
            "systemd-run", "--unit=kubelet", "--property=Delegate=yes", f"{FILES}/kubelet",
            "--config=/etc/kubernetes/kubelet.json", "--kubeconfig=/etc/kubernetes/client.json",
            "--node-ip=10.0.2.15",
        )  # fmt: skip
        wait_until(lambda: " Ready" in self.kubectl("get", "nodes"), "the node to be ready")

    def _start_control_plane(self):
        host, programs = self._host, self._programs
        host.run(
            "openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=kubernetes",
            "-addext", f"subjectAltName=IP:{API},IP:127.0.0.1", "-keyout", "key", "-out", "crt",
        )  # fmt: skip
        (host.folder / "tokens").write_text(f"{TOKEN},tests,tests,system:masters\n")
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        host.start(
            programs / "etcd", "--data-dir=etcd", "--unsafe-no-fsync", "--log-level=error",
            f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
        )  # fmt: skip
        server = host.start(
            programs / "kube-apiserver", f"--etcd-servers={etcd}", "--bind-address=127.0.0.1",
            f"--secure-port={self.port}", f"--advertise-address={API}",
            "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24",
            "--tls-cert-file=crt", "--tls-private-key-file=key", "--token-auth-file=tokens",
            "--authorization-mode=RBAC", "--allow-privileged",
            "--disable-admission-plugins=TaintNodesByCondition",
            "--service-account-key-file=key", "--service-account-signing-key-file=key",
            "--service-account-issuer=https://kubernetes.default.svc",
        )  # fmt: skip

        def is_ready():
            assert server.process.poll() is None, server.stderr
            return self.kubectl("get", "--raw=/readyz", check=False) == "ok"

        wait_until(is_ready, "the API server to start")
        common = [f"--kubeconfig={self._settings}", "--leader-elect=false", "--secure-port=0"]
        host.start(programs / "kube-scheduler", *common)
        manager = programs / "kube-controller-manager"
        host.start(manager, *common, f"--controllers={CONTROLLERS}", "--root-ca-file=crt")

    def kubectl(self, *arguments, check=True):
        command = [
            self._programs / "kubectl",
            f"--kubeconfig={self._settings}",
            "--cache-dir=cache",
        ]
        return self._host.run(*command, *arguments, check=check).stdout

    def helm(self, *arguments):
        command = [self._programs / "helm", f"--kubeconfig={self._settings}", *arguments]
        return self._host.run(*command, env={"HOME": str(self._host.folder)}).stdout

    def shell(self, script):
        """Runs it in the checkout, with kubectl set up."""
        variables = {
            "PATH": f"{self._programs}:/usr/bin",
            "KUBECONFIG": str(self._settings),
            "HOME": str(self._host.folder),
        }
        return self._host.run("bash", "-ec", f'cd "$0"; {script}', CHECKOUT, env=variables).stdout

    def install_chart(self, *values):
        values = [
            f"image.repository={IMAGE}",
            "image.tag=daemon",
            "image.pullPolicy=Never",
            *values,
        ]
        chart = CHECKOUT / "deploy/helm/rankwatch"
        self.helm("install", "rankwatch", chart, "-n", "kube-system", "--set", ",".join(values))
        self.kubectl(
            "rollout", "status", "-n", "kube-system", "daemonset/rankwatch", "--timeout=10m"
        )

    def create(self, *objects):
        file = self._host.folder / "objects.json"
        file.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
        self.kubectl("create", "-f", file)

    def add_namespace(self, name):
        self.kubectl("create", "namespace", name)
        account = ["get", "-n", name, "serviceaccount/default"]
        wait_until(lambda: self.kubectl(*account, check=False), "its service account")

    def pod(self, title):
        namespace, name = title.split("/")
        return json.loads(self.kubectl("get", "-n", namespace, f"pod/{name}", "-ojson"))

    def log(self, title, container="*"):
        """From the node, since the API server has no way to the kubelet."""
        files = f"/var/log/pods/{title.replace('/', '_')}_*/{container}/*.log"
        return self.node.shell(f"cat {files} 2>/dev/null | cut -d' ' -f4-")

    def verdicts(self, title):
        """The Events that rankwatch has posted on the pod."""
        namespace, name = title.split("/")
        selector = f"--field-selector=involvedObject.name={name},source=rankwatch"
        return json.loads(self.kubectl("get", "events", "-n", namespace, selector, "-ojson"))[
            "items"
        ]


def _images(folder):
    """The package's image, and the same as a pod's sandbox, since there is no registry."""
    layout = folder / "layout"
    shutil.unpack_archive(package("image"), layout)
    (layout / "manifest.json").unlink()
    (tag,) = subprocess.check_output(["umoci", "list", f"--layout={layout}"], text=True).split()
    image = f"--image={layout}:{tag}"
    subprocess.run(["umoci", "tag", image, "daemon"], check=True)
    sleeping = ["--config.entrypoint=sleep", "--config.cmd=inf"]
    subprocess.run(["umoci", "config", image, "--tag=sandbox", *sleeping], check=True)
    return shutil.make_archive(folder / "images", "tar", layout)


def pod_object(title, *command, labels=None, env=None, container=None, **spec):
    """A pod of the package's image, with the test jobs and the daemon's socket."""
    namespace, name = title.split("/")
    folders = {"jobs": f"{FILES}/jobs", "socket": "/run/rankwatch"}
    trainer = {
        "name": "trainer",
        "image": f"{IMAGE}:daemon",
        "imagePullPolicy": "Never",
        "command": list(map(str, command)),
        "env": [{"name": key, "value": str(value)} for key, value in (env or {}).items()],
        "volumeMounts": [{"name": key, "mountPath": path} for key, path in folders.items()],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": labels or {}},
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 2,
            "containers": [trainer | (container or {})],
            "volumes": [{"name": key, "hostPath": {"path": path}} for key, path in folders.items()],
        }
        | spec,
    }
