"""Judges the Xid errors in a log, or in this machine's kernel log at the time of its failure."""

import re

from rankwatch.diagnosis.case import Verdict
from rankwatch.diagnosis.known_errors import FROM_THE_GPU
from rankwatch.diagnosis.logs import kernel
from rankwatch.diagnosis.logs.clock import same_host, seconds_apart
from rankwatch.diagnosis.logs.root_cause import Failure, title
from rankwatch.diagnosis.rules.gpu import BLAME, chain_remarks, gravity, recovery_of
from rankwatch.model.gpu_evidence import GpuIncident, incident_in
from rankwatch.model.gpus import Gpu
from rankwatch.model.logs import Clue, Traces
from rankwatch.model.messages import join, msg
from rankwatch.model.xids import Meaning, advice_for, reason_of_xid

# A collective's timeout may have to pass before a rank notices.
_UNTIL_NOTICED = 2400


def explain_xid(failure: Failure, traces: Traces) -> Verdict | None:
    """Return the GPU's fault, where the failure is of a kind that it brings about."""
    clue, root = _gravest(failure, traces), failure.root
    if not clue or not (meaning := _meaning(clue)).action:
        return None
    incident, incidents = incident_in(clue), list(map(incident_in, _clues(failure, traces)))
    recovery = recovery_of(incidents, incident.pci)
    same = (each for each in incidents if (each.pci, each.xid) == (incident.pci, incident.xid))
    is_its_own = any(_is_its_own(each, failure) for each in same)
    from_the_gpu = bool(re.search(FROM_THE_GPU, root.words or "")) or root.nature == "timeout"
    known = root.known_error
    if known and known.cause == "cuda_oom":
        return None
    is_all_there_is = root.clue("xid") is not None
    # What failed in one program says nothing of another, and killing a process can cause an Xid.
    if not (is_all_there_is or (from_the_gpu and (is_its_own or not meaning.one_process))):
        return None
    device: str = msg("a GPU")
    if pci := incident.pci:
        device = (
            msg("the switch at {address}", address=pci)
            if incident.sxid
            else msg("the GPU at {address}", address=pci)
        )
    fault = msg(
        "{meaning} ({xid}). {blame}",
        meaning=meaning.text,
        xid=incident.label,
        blame=BLAME[meaning.blame],
    )
    summary = msg(
        "{process} failed after a fault on {device}: {fault}",
        process=title(failure, root),
        device=device,
        fault=fault,
    )
    if is_all_there_is:
        summary = msg("The driver logged a fault on {device}: {fault}", device=device, fault=fault)
    specific = known.advice if known and known.in_kernel and meaning.blame == "program" else None
    where = msg("The log") if clue in failure.log.clues else msg("This machine's kernel log")
    kind = "SXid" if incident.sxid else "Xid"
    basis = msg("{log} has that {xid}.", log=where, xid=kind)
    if is_its_own:
        basis = msg("{log} has that {xid} for its pid.", log=where, xid=kind)
    owner = (
        msg("Whether this rank used that switch.")
        if incident.sxid
        else msg("Whether this rank used that GPU.")
    )
    return Verdict(
        "gpu_fault",
        "inferred",
        summary,
        advice=[advice_for(specific or meaning.action, recovery)],
        basis=[basis, *chain_remarks(incident, recovery)],
        missing=[] if is_its_own or is_all_there_is else [owner],
        reason=reason_of_xid(incident.xid, sxid=incident.sxid),
    )


def gpus_to_recover(failure: Failure, traces: Traces) -> list[Gpu]:
    """Return the GPU of the gravest Xid, if the driver asks for its reset or for a reboot."""
    clue = _gravest(failure, traces)
    pci = incident_in(clue).pci if clue else None
    recovery = recovery_of(map(incident_in, _clues(failure, traces)), pci)
    return [Gpu(None, pci=pci, recovery=recovery)] if recovery else []


def xid_remarks(failure: Failure, traces: Traces) -> list[str]:
    """Say what an Xid means that was not taken for the cause."""
    if not (clue := _gravest(failure, traces)):
        return []
    meaning = _meaning(clue)
    logged = msg(
        "The driver logged {xid}: {meaning}.", xid=incident_in(clue).label, meaning=meaning.text
    )
    if meaning.action:
        return [join([logged, msg("Nothing links it to this failure.")])]
    return [join([logged, msg("It is not known to crash programs.")])]


def _gravest(failure: Failure, traces: Traces) -> Clue | None:
    """Return the line that explains most.

    A failing GPU makes kernels fail too, so its own Xid counts before theirs. Of those, the rank's
    own come first.
    """

    def order(clue: Clue) -> tuple[bool, ...]:
        incident = incident_in(clue)
        may_be_anothers = incident.meaning.one_process and not _is_its_own(incident, failure)
        return not incident.meaning.action, may_be_anothers, *gravity(incident)

    return min(_clues(failure, traces), key=order, default=None)


def _is_its_own(incident: GpuIncident, failure: Failure) -> bool:
    return incident.pid is not None and incident.pid in failure.suspects


def _clues(failure: Failure, traces: Traces) -> list[Clue]:
    clues = [
        each
        for each in failure.episode.of_kind("xid")
        if (seconds_apart(each.stamp, failure.stamp) or 0) <= _UNTIL_NOTICED
    ]
    if failure.stamp and same_host(failure.host, traces.host):
        clues += kernel.nearby(failure, traces, "xid")
    return clues


def _meaning(clue: Clue) -> Meaning:
    return incident_in(clue).meaning
