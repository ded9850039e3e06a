"""The ways in which memory runs out, each with the facts and the advice that its owner needs."""

import pytest

from support.reports import MIB, assert_follows_root, functions, one_screen, rank

CONTAINER = "docker-" + "3f2a9c01" * 8
MODEL = "/var/tmp/model"


def run_story(guest, wrapper, *options, ranks=2, **settings):
    job = guest.start(*wrapper, *guest.toy_job(*options, ranks=ranks, program="hungry"), **settings)
    pid = job.ready(ranks)[0]
    job.wait()
    return answer(guest, pid)


def answer(guest, pid):
    report = guest.ask("why", pid)
    one_screen(guest, "--job", report["job"]["id"])
    root = report["root_cause"]
    return report, root, " ".join(root["advice"])


def held_by(finding, kind):
    return sum(each["size"] for each in finding["memory"]["holders"] if each["kind"] == kind)


def test_save(guest):
    wrapper = guest.limited_slice("research", "MemoryMax=400M")
    report, root, advice = run_story(guest, wrapper, "save", "--hold", 80, "--fsdp", "full_shard")
    memory = root["memory"]
    assert (root["cause"], root["host"], root["rank"]) == ("oom_cgroup", "guest", 1)
    assert (memory["limit"], memory["limit_cgroup"]) == (400 * MIB, "/research.slice")
    assert (memory["pattern"], memory["cgroup"]["shared"]) == ("spike", False)
    assert 180 * MIB < memory["growth"]["size"] < 260 * MIB
    assert {"path": "/var/tmp/final-checkpoint.pt", "size": 0, "access": "writing"} in memory[
        "files"
    ]
    assert 0.9 * 400 * MIB < sum(each["size"] for each in memory["holders"]) < 1.05 * 400 * MIB
    assert "while saving final-checkpoint.pt" in advice
    assert "SHARDED_STATE_DICT" in advice
    assert (root["phase"]["name"], functions(root)) == ("saving", ["take", "save", "<module>"])
    assert report["job"]["unfinished_checkpoint"]["path"] == "/var/tmp/final-checkpoint.pt"
    assert "would fit" not in advice
    assert_follows_root(report, rank(report, 0))


def test_creep(guest):
    wrapper = guest.scope(CONTAINER, "MemoryMax=200M")
    for run in range(2):
        changing = ["--output_dir", f"/var/tmp/run-{run}", "--master_port", 29500 + run]
        report, root, advice = run_story(guest, wrapper, "creep", *changing)
    memory = root["memory"]
    assert (root["cause"], root["rank"], memory["pattern"]) == ("oom_cgroup", 1, "leak")
    said = "container 3f2a9c013f2a ran out of memory (OOM) at its limit of 200 MiB"
    assert said in root["summary"]
    assert memory["host"]["available"] > 1000 * MIB
    assert 5 * MIB < memory["growth"]["size"] / memory["growth"]["seconds"] < 7 * MIB
    assert "only delays the kill" in advice
    assert "died this way 2 times, each time about" in root["recurrence"]["summary"]
    assert root["placement"]["reason"] == "it runs in a container"

    job = report["job"]["id"]
    warning, death = [each for each in guest.ask("events") if each["job"] == job]
    assert (warning["kind"], death["kind"]) == ("memory_warning", "death")
    assert warning["time"] < root["time"]
    assert warning["summary"].startswith("At this rate rank 1 reaches the 200 MiB memory limit")
    entries = guest.journal(f"RANKWATCH_JOB={job}")
    assert [each["RANKWATCH_EVENT"] for each in entries] == ["memory_warning", "death"]


def test_eval(guest):
    wrapper = guest.limited_slice("evaluating", "MemoryMax=500M")
    _, root, advice = run_story(guest, wrapper, "evaluate", "--hold", 40, "--do_eval", ranks=4)
    memory = root["memory"]
    assert (root["cause"], root["phase"]["name"]) == ("oom_cgroup", "evaluating")
    assert (memory["pattern"], root["placement"]["placed"]) == ("spike", True)
    assert memory["growth"]["flat_seconds"] > 10
    assert any("GPU memory" in each for each in root["ruled_out"])
    assert "while evaluating. Trainer keeps every logit" in advice
    assert "3 ranks of this size would fit" in advice


def trainer(guest, *wrapper, layers, width):
    model = f"/var/tmp/gpt-{layers}-{width}"
    guest.run("/opt/torch/bin/python", f"{guest.jobs}/finetune.py", "make", model, layers, width)
    job = guest.start(*wrapper, *guest.torchrun(model, program="finetune"))
    pid = job.expect("loading", 2)[0]["pid"]
    job.wait()
    print(job.stderr[-3000:])  # the README sets it beside the answer
    return answer(guest, pid)


@pytest.mark.torch
def test_eval_with_the_real_trainer(guest):
    report, root, advice = trainer(guest, layers=1, width=8)
    assert (root["cause"], report["job"]["launcher"]) == ("oom_host", "torchrun")
    assert (root["phase"]["name"], root["step"]) == ("evaluating", {"number": 10, "total": 20})
    assert {"evaluation_loop", "main"} < set(functions(root))
    assert "while evaluating. Trainer keeps every logit" in advice


@pytest.mark.torch
def test_load_with_the_real_trainer(guest):
    wrapper = guest.limited_slice("weights", "MemoryMax=1400M")
    _, root, advice = trainer(guest, *wrapper, layers=12, width=1024)
    assert (root["cause"], root["phase"]["name"]) == ("oom_cgroup", "loading")
    assert "Each of the 2 ranks was loading its own copy of the weights (model-000" in advice
    assert "from_pretrained(device_map" in advice


def make_model(guest):
    guest.shell(
        f"mkdir -p {MODEL}; cd {MODEL};"
        "for n in 1 2 3 4; do truncate -s 64M model-0000$n-of-00004.safetensors; done"
    )


@pytest.mark.parametrize("sharded", [True, False])
def test_load(guest, sharded):
    make_model(guest)
    wrapper = guest.limited_slice("loading", "MemoryMax=500M")
    launcher = {"CROSS_RANK": 0} if sharded else {}  # as deepspeed sets
    _, root, advice = run_story(guest, wrapper, "load", "--model", MODEL, ranks=3, env=launcher)
    assert (root["cause"], root["memory"]["pattern"]) == ("oom_cgroup", "replicas")
    assert "Each of the 3 ranks was loading its own copy" in advice
    assert "model-00003-of-00004.safetensors" in advice
    assert ("deepspeed.zero.Init" in advice) == sharded
    assert ("2 ranks of this size would fit" in advice) != sharded


@pytest.mark.parametrize("placed", [True, False])
def test_workers_growing_by_copy_on_write(guest, placed):
    limit = "MemoryMax=250M"
    wrapper = guest.limited_slice("copying", limit) if placed else guest.scope("copying", limit)
    job = guest.start(*wrapper, *guest.toy_job("copy_on_write", ranks=2, program="hungry"))
    pid = job.ready()[0]
    job.wait()
    guest.shell("systemctl kill -s KILL 'in-copying.scope' 'copying.scope' || true")
    _, root, advice = answer(guest, pid)
    assert (root["cause"], root["memory"]["pattern"]) == ("oom_cgroup", "copy_on_write")
    # Their resident sizes add up to more than twice the limit.
    assert 50 * MIB < held_by(root, "workers") < 130 * MIB
    assert "numpy array" in advice


def test_largest_rank_is_killed_for_the_growth_of_another(guest):
    wrapper = guest.limited_slice("unequal", "MemoryMax=220M")
    _, root, advice = run_story(guest, wrapper, "neighbouring_rank_spikes")
    assert (root["rank"], root["memory"]["pattern"], root["memory"]["growth"]) == (0, "spike", None)
    assert advice.startswith("The memory of rank 1 was flat")


def test_full_tmpfs(guest):
    wrapper = guest.limited_slice("caching", "MemoryMax=200M")
    try:
        _, root, advice = run_story(guest, wrapper, "fill_tmpfs", "--hold", 30, ranks=1)
    finally:
        guest.run("rm", "-f", "/dev/shm/dataset-cache")
    assert (root["cause"], root["memory"]["pattern"]) == ("oom_cgroup", "tmpfs")
    assert held_by(root, "tmpfs") > 120 * MIB
    assert "Delete /dev/shm/dataset-cache" in advice


def test_pinned_memory(guest):
    _, root, advice = run_story(
        guest, guest.limited_slice("pinning", "MemoryMax=250M"), "pin", ranks=1
    )
    assert 100 * MIB <= held_by(root, "pinned") == root["memory"]["pinned"] < 101 * MIB
    assert "pin_memory" in advice


def test_neighbour(guest):
    wrapper = guest.limited_slice("crowded", "MemoryMax=300M")
    job = guest.start(*wrapper, *guest.toy_job("idle", "--hold", 30, program="hungry"))
    pid = job.ready()[0]
    hog = (
        "import time\nheld = []\n"
        "for _ in range(56): held.append(b'x' * (4 << 20)); time.sleep(.1)\ntime.sleep(600)"
    )
    guest.run(
        "systemd-run", "--unit=hog", "--slice=crowded.slice", "--uid=bob", "--collect",
        "--property=OOMScoreAdjust=-900", "/usr/bin/python3", "-c", hog,
    )  # fmt: skip
    job.wait()
    _, root, advice = answer(guest, pid)
    guest.run("systemctl", "stop", "hog")
    top = root["memory"]["holders"][0]
    assert (root["memory"]["pattern"], top["kind"], top["user"]) == ("neighbour", "process", "bob")
    assert f"python3 (pid {top['pid']}, user bob) held" in advice


def test_no_warning_for_a_ramp_that_levels_off_or_for_page_cache(guest):
    wrapper = guest.limited_slice("healthy", "MemoryMax=200M")
    job = guest.start(*wrapper, *guest.toy_job("level_off", ranks=1, program="hungry"))
    report = (job.wait(), guest.ask("why", job.ready(1)[0]))[1]
    history = rank(report, 0)["memory"]["cgroup"]["history"]
    assert max(each["usage"] for each in history) > 190 * MIB
    assert max(each["page_cache"] for each in history) > 50 * MIB
    assert (report["job"]["state"], report["job"]["warnings"]) == ("completed", [])


@pytest.fixture
def without_probes(guest):
    guest.restart_service("procfs")
    yield
    guest.restart_service()


@pytest.mark.slow
@pytest.mark.usefixtures("without_probes")
@pytest.mark.parametrize(
    ("story", "ranks", "limit", "pattern", "advised"),
    [
        (["save", "--hold", 80], 2, 400, "spike", "while saving"),
        (["evaluate", "--hold", 40, "--do_eval"], 4, 500, "spike", "while evaluating"),
        (["load", "--model", MODEL], 3, 500, "replicas", "was loading its own copy"),
        (["copy_on_write"], 2, 250, "copy_on_write", "numpy array"),
    ],
    ids=["save", "eval", "load", "copy_on_write"],
)
def test_story_without_probes(guest, story, ranks, limit, pattern, advised):
    """test_unprivileged.py has the leak."""
    make_model(guest)
    wrapper = guest.scope("unprobed", f"MemoryMax={limit}M")
    job = guest.start(*wrapper, *guest.toy_job(*story, ranks=ranks, program="hungry"))
    pid = job.ready(ranks)[0]
    job.wait()
    guest.shell("systemctl kill -s KILL unprobed.scope || true")
    report, root, advice = answer(guest, pid)
    assert (report["tier"], root["cause"]) == ("procfs", "oom_cgroup")
    assert root["memory"]["pattern"] == pattern and advised in advice
