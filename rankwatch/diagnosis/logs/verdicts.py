"""What a log proves of the death that began a failure, and of those that followed."""

import os
import re
from signal import (
    SIGABRT,
    SIGBUS,
    SIGFPE,
    SIGHUP,
    SIGILL,
    SIGINT,
    SIGKILL,
    SIGSEGV,
    SIGXCPU,
)

from rankwatch.diagnosis.case import Verdict
from rankwatch.diagnosis.cuda_oom import figures_in, others_on_the_gpu
from rankwatch.diagnosis.known_errors import BY_REASON
from rankwatch.diagnosis.logs import kills
from rankwatch.diagnosis.logs.death import Death
from rankwatch.diagnosis.logs.errors import advice_on_the_first, is_a_launchers
from rankwatch.diagnosis.logs.gpu_faults import explain_xid
from rankwatch.diagnosis.logs.hangs import RECORD_CALLS
from rankwatch.diagnosis.logs.kernel import KernelAccount
from rankwatch.diagnosis.logs.kills import weigh_unexplained_kill
from rankwatch.diagnosis.logs.root_cause import Failure, how_it_ended, title
from rankwatch.diagnosis.rules.exits import SIGNAL_CAUSES
from rankwatch.model.logs import Traces
from rankwatch.model.messages import join, msg
from rankwatch.model.report import Fault
from rankwatch.model.text import duration, gist, headline, is_library, signal_name

_BUILT_FOR = msg(
    "Check that the job's native libraries were built for your versions of torch, CUDA and Python."
)
_CRASHES: dict[int, tuple[str, str]] = {
    SIGSEGV: (msg("a segmentation fault"), _BUILT_FOR),
    SIGILL: (
        msg("an illegal instruction"),
        msg("Check whether a library was built for a newer CPU than that node has (see `lscpu`)."),
    ),
    SIGFPE: (
        msg("an arithmetic error (SIGFPE)"),
        msg("Look for a division by zero, such as by a size that is 0."),
    ),
    SIGBUS: (
        msg("a bus error"),
        msg(
            "Run `df /dev/shm`: the usual cause is a full /dev/shm. In a container, raise "
            "--shm-size. Otherwise check whether a memory-mapped file was truncated, or its disk "
            "is full."
        ),
    ),
}
_ALL_ON_GPU_0 = msg(
    "This rank used GPU 0. Unless each rank sees only its own GPU, call "
    "torch.cuda.set_device(LOCAL_RANK) first, and give torch.load a map_location."
)
_ON_THIS_NODE = re.compile(r"by peer \[(?:127\.|::1\])")
_QUOTED = 280
_RAISED = re.compile(r"\S+(?:Error|Exception) *: |Exception: ")
_ACCOUNTS = ("failed", "blamed", "ended", "signalled", "worker", "crashed", "timeout")


def explain_root(
    failure: Failure, traces: Traces, oom_kill: KernelAccount | None, trap: KernelAccount | None
) -> Verdict:
    if oom_kill:
        return kills.explain_oom_kill(failure, oom_kill)
    verdict = (
        explain_xid(failure, traces)
        or (failure.hang and failure.hang.verdict)
        or kills.explain_reported_shortage(failure)
        or kills.explain_stop_by_platform(failure)
    )
    if verdict:
        return verdict
    root = failure.root
    if root.signal in _CRASHES and not root.nature:
        return _crash(failure, root, trap)
    verdict = explain_own_end(failure, root)
    if verdict.cause == "unknown" and root.signal == SIGKILL:
        verdict.ruled_out.append(kills.NOT_THE_GPU)
        weigh_unexplained_kill(failure, traces, verdict)
    return verdict


def explain_other(failure: Failure, death: Death) -> Verdict:
    if not death.was_stopped or death.nature:
        return explain_own_end(failure, death)
    signals = join(map(signal_name, dict.fromkeys(death.stopped_with)), msg(" and "))
    summary = msg(
        "{process} was stopped by its launcher with {signal}.",
        process=title(failure, death),
        signal=signals,
    )
    return Verdict("launcher_teardown", "inferred", summary)


def explain_own_end(failure: Failure, death: Death) -> Verdict:
    """Explain a death from its status and its last words alone."""
    verdict, known = _own_end(failure, death), death.known_error
    if verdict.cause == "cuda_oom" and (words := death.words):
        gpu, figures = figures_in(words)
        if figures:
            verdict.summary = msg(
                "{process} ran out of memory on {gpu}: {figures}.",
                process=title(failure, death),
                gpu=gpu,
                figures=figures,
            )
        if others := others_on_the_gpu(words):
            verdict.summary = join([verdict.summary, others[0]])
            is_misplaced = gpu == "GPU 0" and (death.local_rank or (death.rank or 0) % 8)
            verdict.advice = [_ALL_ON_GPU_0, others[1]] if is_misplaced else [others[1]]
    return (
        verdict.replace(reason=known.reason) if known and known.cause == verdict.cause else verdict
    )


def _own_end(failure: Failure, death: Death) -> Verdict:
    who, nature = title(failure, death), death.nature
    if nature == "timeout":
        return _timeout(failure, death)
    if nature == "lost_peer" and _was_joining(failure, death):
        row = BY_REASON["rendezvous.no_store"]
        return Verdict(
            row.cause,
            "inferred",
            _summary(who, row.summary),
            advice=[row.advice or ""],
            basis=[msg("It lost its connection to the rendezvous store before training started.")],
            reason=row.reason,
        )
    if nature == "lost_peer":
        advice = msg("Pass the other nodes' output to --log too, or run `rankwatch why --hosts`.")
        if _ON_THIS_NODE.search(death.words or ""):
            advice = msg(
                "Look for code that lets one rank exit early, such as sys.exit or fewer batches. "
                "The other rank was on the same node, and this log has no error from it."
            )
        return Verdict(
            "peer_lost",
            "inferred",
            msg("{process} failed because it lost its connection to another rank.", process=who),
            advice=[advice],
            basis=[_its_error(death, msg("a lost connection to another rank"))],
            missing=[msg("Which rank exited first, and why: this log does not say.")],
        )
    if nature == "lost_worker":
        return Verdict(
            "worker_lost",
            "inferred",
            msg("{process} failed because a data worker exited.", process=who),
            advice=[known.advice] if (known := death.known_error) and known.advice else [],
            basis=[msg("It lost its connection to a DataLoader worker.")],
            missing=[msg("How the worker died.")],
        )
    if death.traceback and (not death.signal or death.was_stopped or death.signal != SIGKILL):
        return _exception(failure, death)
    if death.clue("error") and death.words and not death.signal:
        return _error_line(failure, death, death.words)
    if death.signal in _CRASHES:
        return _crash(failure, death, None)
    if death.signal:
        return _signal(failure, death, death.signal)
    if death.code is None:
        return Verdict(
            "unknown",
            "unknown",
            msg("{process} died; the log does not say how.", process=who),
            advice=[
                msg("Read that process's own output, and search `dmesg` on its node for its pid.")
            ],
            basis=[msg("Ray lists the same possible causes for every such death.")]
            if failure.launcher == "Ray"
            else [],
            missing=[msg("Its exit status.")],
        )
    return Verdict(
        "exit_status",
        "inferred",
        msg("{process} {predicate}.", process=who, predicate=how_it_ended(death)),
        advice=[msg("Read that process's own output: this log has no fatal traceback from it.")],
        basis=_witness(death),
        missing=[msg("Why it exited.")],
    )


def _summary(process: str, predicate: str | None) -> str:
    return msg("{process} {predicate}", process=process, predicate=predicate)


def _was_joining(failure: Failure, death: Death) -> bool:
    functions = [frame.function for frame in death.traceback.stack] if death.traceback else []
    is_the_stores = "RendezvousConnectionError" in (death.words or "")
    # Its monitor asks the store all through a run.
    is_joining = is_the_stores and "num_nodes_waiting" not in functions
    has_run = failure.episode.progress(0, death.position) or failure.episode.of_kind("stopped")
    return (is_joining or "init_process_group" in functions) and not has_run


def _its_error(death: Death, what: str) -> str:
    """An exception has a row of its own in the answer, and any other error is quoted."""
    if death.traceback or not death.words:
        return msg("Its error is {kind}.", kind=what)
    return msg('Its error is {kind}: "{error}"', kind=what, error=gist(death.words, _QUOTED))


def _witness(death: Death) -> list[str]:
    clue = death.clue(*_ACCOUNTS)
    if not clue:
        return []
    source = {
        "shell": msg("The shell"),
        "subprocess": msg("Its parent process"),
        "C++": msg("The C++ runtime"),
    }
    return [msg("{source} reported it.", source=source.get(clue.source, clue.source))]


def _exception(failure: Failure, death: Death) -> Verdict:
    assert death.traceback
    who, name = title(failure, death), death.traceback.exception.type
    known = death.known_error
    if known and known.cause == "interrupted":
        return Verdict(
            known.cause,
            "inferred",
            _summary(who, known.summary),
            basis=[msg("It raised {exception}.", exception=name)],
        )
    advice = (known and known.advice) or advice_on_the_first(death.traceback)
    raised = msg(
        "raised {exception}", exception=headline(name, death.traceback.exception.message, _QUOTED)
    )
    if death.nature == "relayed":
        is_told = not is_a_launchers(death.traceback)
        return Verdict(
            "python_exception" if is_told else "unknown",
            "inferred" if is_told else "unknown",
            _summary(who, raised),
            advice=[
                advice
                or msg(
                    "Look for an earlier error above this one, or in the output of the first "
                    "process that failed."
                )
            ],
            basis=[msg("Its traceback is in the log.")] * is_told,
            missing=[msg("The original error that caused this one: the log does not have it.")],
        )
    if not advice and (stack := death.traceback.stack):
        scripts = (each for each in stack if each.file.endswith(".py"))
        own = next((each for each in scripts if not is_library(each.file)), stack[0])
        advice = msg(
            "Start at {place}, in {function}.",
            place=f"{os.path.basename(own.file)}:{own.line}",
            function=own.function,
        )
    first = death.traceback.wrapped
    # The last line with a row's words is quoted, and a row's own pattern can reach further.
    chain = death.words if known and known.quote else None
    chain = chain or "\n".join([death.traceback.exception.message, first.message if first else ""])
    before: list[str] = []
    if line := death.reason_line:
        chain = line.clue.text
        before = [msg('Before the traceback, the log has "{line}"', line=gist(chain, _QUOTED))]
    status = _what_followed(death)
    if death.was_stopped or (not death.has_status and failure.launcher):
        status = msg("then the job failed")
    return Verdict(
        known.cause if known else "python_exception",
        "inferred",
        _summary(who, (known and known.describe(chain.strip())) or raised),
        advice=[advice] if advice else [],
        basis=[
            msg("Its traceback is in the log, and {what_followed}.", what_followed=status),
            *before,
        ],
    )


def _what_followed(death: Death) -> str:
    if death.has_status:
        return msg("then it {ended}", ended=how_it_ended(death))
    return msg("no progress follows it")


def _error_line(failure: Failure, death: Death, words: str) -> Verdict:
    who, known = title(failure, death), death.known_error
    ended = how_it_ended(death) if death.has_status else msg("stopped")
    cause = known.cause if known else "python_exception"
    if cause == "python_exception" and not (_RAISED.match(words) or (known and known.in_kernel)):
        cause = "exit_status"
    error, after = gist(words, _QUOTED), _what_followed(death)
    told = (known and known.describe(words, ended)) or msg(
        '{ended} after this error: "{error}"', ended=ended, error=error
    )
    if not known or known.quotes or not known.summary:
        basis = msg("That line is in the log, and {what_followed}.", what_followed=after)
    else:
        basis = msg('The log has "{error}", and {what_followed}.', error=error, what_followed=after)
    return Verdict(
        cause,
        "inferred",
        _summary(who, told),
        advice=[
            (known and known.advice)
            or msg("Fix that error. The lines around it in the log may say more.")
        ],
        basis=[basis],
        missing=[] if death.has_status or known else [msg("Its exit status.")],
    )


def _timeout(failure: Failure, death: Death) -> Verdict:
    operation, limit = death.fact("operation"), death.fact("limit")
    waited = duration(int(limit) / 1000) if limit else msg("too long")
    if operation:
        what = msg(
            "timed out: it waited {duration} for the other ranks in {call}",
            duration=waited,
            call=operation,
        )
    elif death.fact("stuck"):
        what = msg("was stuck in a call to CUDA or NCCL")
    else:
        what = msg("timed out: it waited {duration} for the other ranks", duration=waited)
    who = title(failure, death)
    if death.signal == SIGABRT:
        summary = msg("{process} {predicate}, and aborted.", process=who, predicate=what)
    else:
        summary = msg("{process} {predicate}.", process=who, predicate=what)
    advice = [
        msg(
            "Find a rank that logged no timeout, and read its last output: a rank that times out "
            "is usually not the cause."
        )
    ]
    quiet = [each for each in failure.deaths if each.was_stopped and not each.nature]
    if len(quiet) == 1 and death is failure.root:
        advice.append(
            msg(
                "{process} logged no timeout before its launcher stopped it.",
                process=title(failure, quiet[0]),
            )
        )
    if "gloo" not in (death.words or ""):
        advice.append(RECORD_CALLS)
    return Verdict(
        "collective_timeout",
        "inferred",
        summary,
        advice=[join(advice)],
        basis=[
            msg("NCCL's watchdog logged the timeout.")
            if death.clue("timeout")
            else _its_error(death, msg("a timeout"))
        ],
        missing=[msg("Which rank never made the call, and why.")],
    )


def _crash(failure: Failure, death: Death, trap: KernelAccount | None) -> Verdict:
    assert death.signal
    what, advice = _CRASHES[death.signal]
    verdict = Verdict(SIGNAL_CAUSES[death.signal], "inferred", "", advice=[advice])
    if trap:
        module, address = trap.facts.get("module"), trap.facts.get("address")
        verdict.fault = Fault(int(address, 16) if address else None, None, module)
        if address:
            what = msg("{fault} at address {address}", fault=what, address=hex(int(address, 16)))
        if module:
            what = msg("{fault} in {library}", fault=what, library=module)
        verdict.basis = [msg("{log} has that fault for pid {pid}.", log=trap.where, pid=trap.pid)]
    else:
        verdict.basis = [
            msg(
                "It {ended}. That signal rarely comes from another process.",
                ended=how_it_ended(death),
            )
        ]
        verdict.missing = [msg("The address and the library of the crash.")]
    if not failure.log.crash_stacks and death.signal != SIGBUS:
        verdict.advice.insert(0, msg("Run with PYTHONFAULTHANDLER=1 to get the Python line."))
    who = title(failure, death)
    if death.signal == SIGBUS:
        verdict.summary = msg("{process} died of {fault}.", process=who, fault=what)
    else:
        verdict.summary = msg("{process} crashed in native code: {fault}.", process=who, fault=what)
    return verdict


def _signal(failure: Failure, death: Death, number: int) -> Verdict:
    who = title(failure, death)
    ended = kills.how_the_signal_came(death, number)
    verdict = Verdict(
        "unknown",
        "inferred",
        msg("{process} {predicate}.", process=who, predicate=ended),
        basis=_witness(death),
    )
    if number == SIGABRT:
        known = death.known_error
        verdict.cause = known.cause if known and known.cause != "python_exception" else "abort"
        verdict.summary = msg("{process} aborted in native code.", process=who)
        if thrown := death.fact("thrown"):
            verdict.summary = msg(
                "{process} aborted in native code on an uncaught {exception}.",
                process=who,
                exception=thrown,
            )
        if words := death.words:
            told = known.describe(words, msg("aborted")) if known else None
            quoted = msg(
                'aborted in native code after this error: "{error}"', error=gist(words, _QUOTED)
            )
            verdict.summary = _summary(who, told or quoted)
        general = (
            msg("Search the web for that error message.")
            if words
            else msg("Read the process's last output before the abort for the reason.")
        )
        verdict.advice = [(known and known.advice) or general]
    elif number == SIGINT:
        verdict.cause, verdict.summary = (
            "interrupted",
            msg("{process} received SIGINT, probably from Ctrl-C.", process=who),
        )
    elif number == SIGHUP:
        verdict.cause = "terminal_hangup"
        verdict.summary = msg(
            "{process} {ended}: its terminal was probably closed.", process=who, ended=ended
        )
        verdict.advice = [
            msg("Start the job in tmux or with setsid; nohup does not protect torchrun.")
        ]
        verdict.missing = [msg("Who sent the signal.")]
    elif number == SIGXCPU:
        verdict.cause, verdict.summary = (
            "cpu_limit",
            msg("{process} reached its CPU time limit.", process=who),
        )
        verdict.advice = [msg("Raise `ulimit -t`.")]
    else:
        verdict.confidence, verdict.basis = "unknown", []
        verdict.summary = msg(
            "{process} {ended}; the log does not say who sent the signal.", process=who, ended=ended
        )
        verdict.advice = [
            msg(
                "Check the logs of the scheduler and the container runtime, and `journalctl`, at "
                "that time."
            )
        ]
        verdict.missing = [msg("Who sent the signal, and why.")]
    return verdict
