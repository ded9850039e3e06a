"""Nothing is lost or doubled while the database is down and the shipper is killed."""

import random
import signal
import time

import pytest

from support.fleet import Fleet
from support.postgres import running_postgres
from support.waiting import wait_until

pytestmark = [pytest.mark.timeout(1200, func_only=True), pytest.mark.usefixtures("ebpf")]
NODE = "gpu01"
OUTAGE_SECONDS = 600
KILLS = 100
COUNT_WRITES = """
CREATE TABLE writes (job text);
CREATE FUNCTION note() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO public.writes VALUES (NEW.job); RETURN NEW; END';
CREATE TRIGGER note AFTER INSERT ON rankwatch.parts FOR EACH ROW EXECUTE FUNCTION note();
"""


@pytest.fixture
def fleet(host):
    with running_postgres() as postgres:
        fleet = Fleet(host, postgres)
        host.environment |= fleet.on(NODE)
        host.socket = host.environment["RANKWATCH_SOCKET"]
        host.start_daemon()
        yield fleet


def fail_a_job(host):
    """Returns its id, from the daemon."""
    ranks = host.idle_ranks(2)
    ranks[0].kill()
    report = host.client.why(ranks[0].pid, wait=60)
    assert report.root_cause.cause == "killed_by_process"
    ranks[1].kill()
    for each in ranks:
        each.wait()
    return report.job.id


def await_exactly(fleet, jobs):
    def shipped():
        rows = fleet.postgres.sql("SELECT job, final AND trouble IS NOT NULL FROM rankwatch.parts")
        return sorted(row for row in rows if row[0] in jobs)

    wait_until(lambda: shipped() == sorted((job, True) for job in jobs), "each job to be shipped")


def test_database_is_down_for_ten_minutes(fleet, host):
    shipper, jobs = fleet.start_shipper(NODE), [fail_a_job(host)]
    await_exactly(fleet, jobs)
    fleet.postgres.stop()
    end = time.monotonic() + OUTAGE_SECONDS
    while time.monotonic() < end:
        jobs.append(fail_a_job(host))
        time.sleep(10)  # the outage's length is what is tested
    fleet.postgres.start()
    await_exactly(fleet, jobs)
    wait_until(lambda: "shipping again" in shipper.stderr, "the shipper to say so")
    assert shipper.process.poll() is None and len(shipper.stderr.splitlines()) <= 5


def test_shipper_is_killed_at_random_beside_another(fleet, host):
    chance = random.Random(18)
    jobs = [fail_a_job(host) for _ in range(30)]
    wait_until(lambda: all(job.final for job in host.client.jobs(100)), "the jobs to end")
    fleet.postgres.sql(COUNT_WRITES)
    admin = fleet.postgres.connect()
    connected = "SELECT FROM pg_stat_activity WHERE usename = %s"
    settled = set(jobs[:20])
    for number in range(KILLS):
        if number % 4 == 0:
            jobs.append(fail_a_job(host))
        shippers = [fleet.start_shipper(NODE) for _ in range(1 + (number % 10 == 0))]
        # Most of a shipper's first moments are imports, where a kill shows nothing.
        while not admin.execute(connected, [NODE]).rowcount:
            assert shippers[0].process.poll() is None, shippers[0].stderr
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.06))
        for shipper in shippers:
            shipper.process.send_signal(signal.SIGKILL)
            shipper.wait()
            assert shipper.stderr == ""
    fleet.start_shipper(NODE)
    await_exactly(fleet, jobs)
    writes = [job for (job,) in admin.execute("SELECT job FROM writes") if job in settled]
    assert sorted(writes) == sorted(settled)
