"""Nodes in network and UTS namespaces, each with a real sshd and a socket and store of its own."""

import json
import shlex
import shutil

from support.conda import conda_environment
from support.machine import Machine
from support.waiting import wait_until

# Long enough for a busy or an emulated machine.
PATIENCE = ["--timeout", 200]


def find_sshd():
    """Debian's package would start a service, so this machine's comes from conda-forge."""
    if installed := shutil.which("sshd", path="/usr/sbin"):
        return installed
    return conda_environment("openssh", "openssh") / "bin/sshd"


class Cluster(Machine):
    """Its commands run on a login node beside them, which watches nothing."""

    def __init__(self, machine, folder, sshd, names):
        self._machine, self.folder, self.jobs = machine, folder, machine.jobs
        self.names, self.environment = names, {}
        command = ["unshare", "--net", "--mount", *machine.job("cluster"), folder, sshd, *names]
        started = machine.start(*command).expect("cluster")[-1]
        self.switch, self.sshd = started["pid"], started["sshd"]
        self._path = machine.run("printenv", "PATH").stdout.strip()
        for name in names:
            self.set_up(name)

    def start(self, *argv, env=None, **options):
        entering = ["nsenter", "-t", self.switch, "-n", "-m"]
        return self._machine.start(*entering, *argv, env=self.environment | (env or {}), **options)

    def write(self, name, text):
        self._machine.run("sh", "-c", 'printf %s "$1" > "$0"', f"{self.folder}/{name}", text)

    def set_up(self, name, login="", store=None, clock_ahead=0):
        """`login` is shell code. rankwatch is not on a node's PATH."""
        variables = {
            "RANKWATCH_SOCKET": f"{self.folder}/{name}.socket",
            "RANKWATCH_STATE_DIR": f"{self.folder}/{store or name}.state",
            "RANKWATCH_CONFIG": f"{self.folder}/config.toml",
            "PATH": "/usr/bin:/bin",
            "OMP_NUM_THREADS": 1,
            "GLOO_SOCKET_IFNAME": "eth0",
        }
        if clock_ahead:
            variables |= {"PYTHONPATH": f"{self.jobs}/wrong_clock", "CLOCK_AHEAD": clock_ahead}
        exports = " ".join(f"{key}={value}" for key, value in variables.items())
        self.write(f"{name}.login", f"export {exports}\n: >> $RANKWATCH_CONFIG\n{login}\n")

    def on(self, name, *argv):
        command = shlex.join(["exec", "env", f"PATH={self._path}", *map(str, argv)])
        return self.start("ssh", "-oBatchMode=yes", name, command)

    def start_daemon(self, name):
        watching = ["rankwatch", "daemon", "--under", self.sshd[name]]
        script = f'path=$PATH; . {self.folder}/{name}.login; PATH=$path; exec "$@" 2>&1'
        entering = ["nsenter", "-t", self.sshd[name], "-n", "-u", "-m"]
        daemon = self._machine.start(*entering, "sh", "-c", script, "sh", *watching)
        daemon.await_line("listening on")

    def launch(self, *options, names=None, each=1, port=29500, program="rank", **by_node):
        """A job without PyTorch. A node is watched by `run`, or as its keyword argument says."""
        names, nodes = names or self.names, []
        for number, name in enumerate(names):
            first = by_node.get("master", names[0]) if number == 0 else names[0]
            launcher = [*self.job("launch_node"), number, len(names), each, f"{first}:{port}"]
            watcher = by_node.get(name, ["rankwatch", "run", "--"])
            nodes.append(self.on(name, *watcher, *launcher, *self.job(program), *options))
            nodes[-1].expect("launched")
        return Job(nodes, each)

    def launch_torchrun(self, program, *options, each=1, **by_node):
        nodes = [
            self.on(
                name, *by_node.get(name, ["rankwatch", "run", "--"]), "torchrun",
                "--nnodes", len(self.names), "--node-rank", number, "--nproc-per-node", each,
                "--master-addr", self.names[0], f"{self.jobs}/{program}.py", *options,
            )
            for number, name in enumerate(self.names)
        ]  # fmt: skip
        return Job(nodes, each)

    def unplug(self, name):
        self.run(*self.job("cluster"), "unplug", name)

    def hosts(self, *more):
        return ["--hosts", ",".join([*self.names, *more]), *PATIENCE]

    def await_answer(self, condition):
        """For what the nodes find by sampling."""

        def fitting_answer():
            asked = self.run("rankwatch", "why", *self.hosts(), "--json", check=False)
            assert asked.returncode in (0, 1), asked.stderr
            report = asked.returncode == 0 and json.loads(asked.stdout)
            return report and condition(report) and report

        return wait_until(fitting_answer, "the nodes' answer to meet its condition")


class Job:
    def __init__(self, nodes, each):
        self.nodes = nodes
        self.pids = {rank: pid for node in nodes for rank, pid in node.ready(each).items()}

    def wait(self):
        for node in self.nodes:
            node.wait()


def states(report):
    return {each["name"]: each["state"] for each in report["nodes"]}
