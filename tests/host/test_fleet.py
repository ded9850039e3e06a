"""The fleet, on a real PostgreSQL, with real jobs on nodes that differ in name and store."""

import os
import shutil
import signal
import zlib

import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.cluster import states
from support.fleet import USER
from support.gpus import FakeGpus
from support.machine import free_port
from support.postgres import PASSWORD
from support.reports import functions, one_screen, rank, root_cause
from support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("fleet")
NODES = ["gpu01", "gpu02"]
HOSTILE = "x'); DROP TABLE rankwatch.parts; -- %s \x1b[2J"


def crash(fleet, number=1, **options):
    job = fleet.launch(NODES, "segfault", **options)
    os.kill(job.pids[number], signal.SIGUSR1)
    job.wait()
    return job.pids[number]


def one_line(done, status):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert PASSWORD not in line
    return line


@pytest.mark.usefixtures("ebpf")
def test_answer_after_the_nodes_are_gone(fleet, host):
    pid = crash(fleet)
    assert fleet.ship(*NODES) == [f"Shipped 1 part of {node}.\n" for node in NODES]
    assert fleet.ship("gpu01") == ["Shipped 0 parts of gpu01.\n"]
    for node in NODES:
        shutil.rmtree(host.folder / node)

    report = fleet.ask("why", "--job", "41")
    root = root_cause(report, "segfault", pid)
    assert (root["host"], root["confidence"], functions(root)[0]) == (
        "gpu02",
        "observed",
        "string_at",
    )
    assert rank(report, 0)["caused_by"] == root["id"]
    (row,) = fleet.ask("jobs")
    assert (row["slurm_job"], row["cause"], row["world_size"]) == ("41", "segfault", 2)
    assert one_screen(fleet, "--job", row["id"][:8]).startswith(f"Rank 1 (pid {pid} on gpu02)")

    stranger = fleet.as_role("mallory", "rankwatch_reader")
    asked = fleet.run("rankwatch", "why", "--job", "41", env=stranger, check=False)
    assert "the fleet has no job '41' that the role mallory may read" in one_line(asked, 1)
    assert fleet.ask("jobs", env=stranger) == []
    assert len(fleet.ask("jobs", env=fleet.as_role("boss", "rankwatch_admin"))) == 1

    bomb = zlib.compress(bytes(200 << 20))
    for body in (b"nonsense", zlib.compress(b"\x81\xa4host\x01"), bomb):
        fleet.postgres.sql("UPDATE rankwatch.parts SET body = %s WHERE host = 'gpu01'", body)
        report = fleet.ask("why", "--job", "41")
        root_cause(report, "segfault", pid)
        assert states(report) == {"gpu02": "in_job", "gpu01": "bad_reply"}


def test_each_role_has_only_its_own_rows(fleet):
    program = f"raise ValueError({HOSTILE!r})"
    (fleet.host.folder / f"{HOSTILE}.py").write_text(program)
    variables = fleet.on("gpu01", SLURM_JOB_ID=HOSTILE)
    fleet.run("rankwatch", "run", "--", "python", f"{HOSTILE}.py", env=variables, check=False)
    fleet.ship("gpu01")
    (row,) = fleet.ask("jobs")
    assert (row["program"], row["user"]) == (f"{HOSTILE}.py", USER)
    assert "\x1b" not in fleet.run("rankwatch", "jobs").stdout + one_screen(
        fleet, "--job", row["id"]
    )

    posing = variables | fleet.as_role("gpu02", "rankwatch_node")
    refused = fleet.run("rankwatch", "fleet", "ship", "--once", env=posing, check=False)
    assert "role gpu02 may not write for gpu01" in one_line(refused, 2)
    with psycopg.connect(fleet.url("gpu02"), autocommit=True) as other:
        assert not other.execute("DELETE FROM rankwatch.parts").rowcount
        assert not other.execute("UPDATE rankwatch.nodes SET cursor = ''").rowcount
    forbidden = {
        fleet.url(USER): "DELETE FROM rankwatch.parts",
        fleet.url("gpu01"): "UPDATE rankwatch.nodes SET host = 'gpu03'",
        fleet.url("chart", "rankwatch_any_node"): "SELECT body FROM rankwatch.parts",
        fleet.url("outsider"): "SELECT FROM rankwatch.nodes",
    }
    for url, statement in forbidden.items():
        with psycopg.connect(url) as database, pytest.raises(psycopg.errors.InsufficientPrivilege):
            database.execute(statement)

    # Sent again, as after the database was restored without its cursor.
    fleet.postgres.sql("UPDATE rankwatch.nodes SET cursor = NULL")
    assert fleet.ship("gpu01") == ["Shipped 1 part of gpu01.\n"]
    assert len(fleet.ask("jobs")) == 1
    fleet.postgres.sql("UPDATE rankwatch.parts SET received = now() - interval '91 days'")
    fleet.ship("gpu01")
    assert fleet.ask("jobs") == []


def test_bad_settings_get_one_line_without_the_password(fleet):
    good = fleet.url(USER, "rankwatch_reader")
    cases = {
        good.replace(PASSWORD, f"{PASSWORD}x"): (3, "password authentication failed"),
        good.replace(str(fleet.postgres.port), str(free_port())): (3, "Connection refused"),
        good.replace(PASSWORD, f"a@{PASSWORD}"): (2, "URL cannot be read"),
        good.replace(PASSWORD, f"{PASSWORD}/a"): (2, "URL cannot be read"),
        good.replace(PASSWORD, f"{PASSWORD}%zz"): (2, "URL cannot be read"),
        good.replace("postgresql:", "https:"): (2, "URL cannot be read"),
        good.rpartition("/")[0] + "/postgres": (2, "run `rankwatch fleet init`"),
    }
    started = [fleet.start("rankwatch", "jobs", env={"RANKWATCH_FLEET_URL": url}) for url in cases]
    for command, (status, words) in zip(started, cases.values(), strict=True):
        assert (command.wait(), command.stderr.count("\n")) == (status, 1), command.stderr
        assert words in command.stderr and PASSWORD not in command.stderr

    fleet.postgres.sql("UPDATE rankwatch.settings SET version = 99")
    admin = {"RANKWATCH_FLEET_URL": fleet.postgres.admin_url}
    for command in (["init"], ["ship", "--once"]):
        done = fleet.run("rankwatch", "fleet", *command, env=admin, check=False)
        assert "version 99" in one_line(done, 2)


@pytest.mark.full
def test_this_node_answers_while_the_fleet_does_not(fleet):
    variables = fleet.on("gpu01", SLURM_JOB_ID="7")
    fleet.run("rankwatch", "run", "--", "python", "-c", "1 / 0", env=variables, check=False)
    variables["RANKWATCH_FLEET_URL"] = f"postgresql://127.0.0.1:{free_port()}/none"
    for command in (["why", "--job", "7"], ["jobs"]):
        done = fleet.run("rankwatch", *command, env=variables)
        assert "this node" in done.stderr and done.stderr.count("\n") == 1
        assert "ZeroDivisionError" in done.stdout or "python_exception" in done.stdout


@pytest.mark.full
@pytest.mark.usefixtures("ebpf")
def test_node_that_has_not_shipped_its_end_is_named(fleet):
    job = fleet.launch(NODES, "segfault")

    def both_run():
        fleet.ship(*NODES)
        return len(fleet.postgres.sql("SELECT FROM rankwatch.parts WHERE world_size = 2")) == 2

    wait_until(both_run, "both parts to be shipped")
    os.kill(job.pids[1], signal.SIGUSR1)
    job.wait()
    fleet.ship("gpu01")
    report = fleet.ask("why", "--job", "41")
    assert states(report) == {"gpu01": "in_job", "gpu02": "behind"}
    assert "output on gpu02: the cause may be there" in one_screen(fleet, "--job", "41")


@pytest.mark.usefixtures("ebpf")
def test_node_that_went_silent(fleet):
    fleet.configure("fleet_seconds = 1")
    job = fleet.launch(NODES)
    shippers = [fleet.start_shipper(node) for node in NODES]
    fleet.await_answer("41", lambda report: len(report.get("nodes", ())) == 2)
    shippers[1].process.kill()
    shippers[1].wait()
    os.kill(job.pids[1], signal.SIGKILL)
    report = fleet.await_answer("41", lambda report: states(report).get("gpu02") == "silent")
    assert [node["suspect"] for node in report["nodes"]] == [False, True]
    assert one_screen(fleet, "--job", "41").startswith("Node gpu02 does not answer")
    (node,) = fleet.ask("fleet", "nodes", env=fleet.as_role("boss", "rankwatch_admin"))
    assert (node["host"], node["state"]) == ("gpu02", "silent")


@pytest.mark.full
def test_only_node_of_a_job_went_silent(fleet):
    fleet.configure("fleet_seconds = 1")
    fleet.launch(["gpu01"])
    shipper = fleet.start_shipper("gpu01")
    fleet.await_answer("41", lambda report: report["job"]["launcher"])
    shipper.process.kill()
    report = fleet.await_answer("41", lambda report: report["job"]["state"] != "running")
    assert (report["job"]["state"], report["root_cause"]) == ("unknown", None)
    assert "was running on gpu01, which stopped reporting" in one_screen(fleet, "--job", "41")


@pytest.mark.full
@pytest.mark.usefixtures("ebpf")
@pytest.mark.parametrize(
    ("action", "cause"), [("sleep", "hang_blocked"), ("spin", "hang_straggler")]
)
def test_hang_across_nodes_is_named_before_any_node_calls_it_a_stall(fleet, action, cause):
    fleet.configure("stall_seconds = 4\nsample_seconds = 0.2\n")
    port = free_port()
    nodes = [
        fleet.start(
            "rankwatch", "run", "--", "torchrun", "--nnodes", 2, "--node-rank", number,
            "--master-addr", "127.0.0.2", "--master-port", port, "--rdzv-conf", "timeout=300",
            f"{fleet.jobs}/hanging.py", action, env=fleet.on(node, SLURM_JOB_ID="41"),
        )
        for number, node in enumerate(NODES)
    ]  # fmt: skip
    pid = nodes[1].ready(1)[1]
    nodes[1].expect("acting")
    for node in NODES:
        fleet.start_shipper(node)
    report = fleet.await_answer("41", lambda report: report["job"]["stall"])
    stall = report["job"]["stall"]
    assert (stall["cause"], stall["ranks"], stall["waiting"]) == (cause, [1], [0])
    assert action in functions(rank(report, 1))
    assert one_screen(fleet, "--job", "41").startswith(f"Rank 1 (pid {pid} on gpu02)")
    (own,) = fleet.ask("jobs", "--local", env=fleet.on("gpu01"))
    assert own["waiting"] and not own["stall"]


@pytest.mark.full
def test_lost_gpu_makes_a_bad_node_only_across_users(fleet, host):
    gpus = FakeGpus(host)
    variables = fleet.on("gpu07")
    job = fleet.start("rankwatch", "run", "--", *fleet.toy_job("raise_error"), env=variables)
    host.environment |= variables
    pids = job.ready()
    gpus.give(pids)
    gpus.add("lost 1")
    host.await_report(pids[1], lambda report: any(gpu["lost"] for gpu in rank(report, 1)["gpus"]))
    os.kill(pids[1], signal.SIGUSR1)
    job.wait()
    fleet.ship("gpu07")
    admin = fleet.as_role("boss", "rankwatch_admin")

    def again(job_id, owner, hours):
        fleet.postgres.sql(
            """WITH copy AS (SELECT to_jsonb(parts) || jsonb_build_object(
                'job', %s::text, 'owner', %s::text, 'trouble', trouble - %s * interval '1 hour'
            ) AS values FROM rankwatch.parts LIMIT 1)
            INSERT INTO rankwatch.parts
            SELECT (jsonb_populate_record(NULL::rankwatch.parts, values)).* FROM copy""",
            job_id, owner, hours,
        )  # fmt: skip

    def check():
        done = fleet.run("rankwatch", "fleet", "nodes", "--check", env=variables, check=False)
        return done.returncode, done.stdout.partition(":")[0]

    again("b", USER, 1)
    assert check() == (0, "gpu07 is suspect")
    again("c", "bob", 2)
    assert check() == (1, "gpu07 is bad")
    (node,) = fleet.ask("fleet", "nodes", env=admin)
    assert (node["faults"], node["jobs"], node["users"]) == (3, 3, 2)
    assert [(gpu["id"][:4], gpu["faults"]) for gpu in node["gpus"]] == [("GPU-", 3)]
    assert "of the node's 3 faults" in fleet.run("rankwatch", "fleet", "nodes", env=admin).stdout
    text = fleet.run("rankwatch", "fleet", "nodes", "--metrics", env=admin).stdout
    values = {each.name: each.samples[0].value for each in text_string_to_metric_families(text)}
    assert (values["rankwatch_fleet_node_bad"], values["rankwatch_fleet_gpu_faults"]) == (1, 3)
    assert fleet.ask("fleet", "nodes", env=fleet.as_role("gpu08", "rankwatch_node")) == []
