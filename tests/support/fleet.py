"""Nodes on this machine, each with a name, a store and a role of its own, and their fleet."""

import itertools
import json
import os
import pwd

from support.cluster import Job
from support.machine import Machine, free_port
from support.waiting import wait_until

USER = pwd.getpwuid(os.geteuid()).pw_name
_numbers = itertools.count()


class Fleet(Machine):
    """Its commands run on a login node that has no records, in the role of this user."""

    def __init__(self, host, postgres):
        self.host, self.postgres, self.jobs = host, postgres, host.jobs
        postgres.new_database(f"fleet{next(_numbers)}")
        self.run("rankwatch", "fleet", "init", env={"RANKWATCH_FLEET_URL": postgres.admin_url})
        self._urls = {}
        (host.folder / "fleet.toml").touch()

    def start(self, *argv, env=None, **options):
        env = env or {}
        url = env.get("RANKWATCH_FLEET_URL") or self.url(USER, "rankwatch_reader")
        return self.host.start(*argv, env={"RANKWATCH_FLEET_URL": url} | env, **options)

    def url(self, role, *groups):
        if role not in self._urls:
            self._urls[role] = self.postgres.url(role, *groups)
        return self._urls[role]

    def as_role(self, role, *groups):
        return {"RANKWATCH_FLEET_URL": self.url(role, *groups)}

    def on(self, node, **more):
        """The variables of a command on that node."""
        return self.as_role(node, "rankwatch_node") | more | {
            "RANKWATCH_HOST": node,
            "RANKWATCH_SOCKET": f"{self.host.folder}/{node}.socket",
            "RANKWATCH_STATE_DIR": f"{self.host.folder}/{node}",
            "RANKWATCH_CONFIG": f"{self.host.folder}/fleet.toml",
        }  # fmt: skip

    def configure(self, text):
        (self.host.folder / "fleet.toml").write_text(text)

    def launch(self, nodes, *options, slurm_job="41", program="rank"):
        """A job of one rank on each node, under `run`."""
        port, started = free_port(), []
        for number, node in enumerate(nodes):
            launcher = [*self.job("launch_node"), number, len(nodes), 1, f"127.0.0.2:{port}"]
            command = ["rankwatch", "run", "--", *launcher, *self.job(program), *options]
            started.append(self.start(*command, env=self.on(node, SLURM_JOB_ID=slurm_job)))
            started[-1].expect("launched")
        return Job(started, 1)

    def ship(self, *nodes):
        commands = [
            self.start("rankwatch", "fleet", "ship", "--once", env=self.on(node)) for node in nodes
        ]
        outputs = [each.process.communicate()[0].decode() for each in commands]
        assert not any(each.wait() for each in commands), [each.stderr for each in commands]
        return outputs

    def start_shipper(self, node):
        return self.start("rankwatch", "fleet", "ship", env=self.on(node))

    def await_answer(self, name, condition):
        def fitting_answer():
            asked = self.run("rankwatch", "why", "--job", name, "--json", check=False)
            assert asked.returncode in (0, 1), asked.stderr
            report = asked.returncode == 0 and json.loads(asked.stdout)
            return report and condition(report) and report

        return wait_until(fitting_answer, "the fleet's answer to meet its condition")
