"""Which rank an error of a GPU is given to."""

from rankwatch.model.evidence import JobEvidence, Member, Node, RankSlot, RankValues
from rankwatch.model.gpu_evidence import GpuIncident, GpuSample
from rankwatch.model.gpus import Gpu, GpuProcess
from rankwatch.model.process import SECOND, Process, ProcessKey
from rankwatch.tracking.gpus import Gpus

KEY, PCI = ProcessKey(7, 0), "0000:3b:00"


def new_job():
    job = JobEvidence("job", Node("node", "boot", "libbpf", KEY, 1, 0, 0), 0, None, 0)
    process = Process(KEY, 0, "python", "python", kernel_pid=KEY.pid)
    job.members[KEY] = Member(process, "rank", RankSlot(RankValues(None, 0, 1), 0, KEY))
    return job, job.members[KEY]


def sample(ecc=0):
    return GpuSample(0, [Gpu(0, pci=PCI, ecc_uncorrected=ecc, others=[GpuProcess(KEY.pid, 1)])])


def test_ecc_error_from_before_the_job_is_not_its_fault():
    gpus, (job, rank) = Gpus(), new_job()
    gpus.sampled([], sample())
    gpus.sampled([job], sample(ecc=1))
    assert rank.gpu_incidents == []
    gpus.sampled([job], sample(ecc=2))
    assert len(rank.gpu_incidents) == 1


def test_xid_that_the_log_then_gives_to_another_process():
    gpus, (job, rank) = Gpus(), new_job()
    gpus.sampled([job], sample())
    gpus.erred([job], GpuIncident(0, PCI, 31))
    assert len(rank.gpu_incidents) == 1
    gpus.erred([job], GpuIncident(1, PCI, 31, pid=99))
    assert rank.gpu_incidents == []


def test_storm_of_harmless_xids_does_not_push_out_a_fatal_one():
    gpus, (job, rank) = Gpus(), new_job()
    gpus.sampled([job], sample())
    for number, xid in enumerate([79, *[145] * 100]):
        gpus.erred([job], GpuIncident(60 * number * SECOND, PCI, xid))
    assert (rank.gpu_incidents[0].xid, len(rank.gpu_incidents)) == (79, 16)
