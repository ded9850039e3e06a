"""Deaths by a hardware trap, or by abort()."""

import os
import re
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV

from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.known_errors.distributed import LOST_CONNECTION
from rankwatch.diagnosis.raised import known_error_of, uncaught_in_cpp
from rankwatch.diagnosis.rules.limits import is_shared_memory, shared_memory_full
from rankwatch.model.messages import msg
from rankwatch.model.process import FileLocation, NativeCode, Signal
from rankwatch.model.report import Fault
from rankwatch.model.text import printable, signal_name, size

_CODES: dict[int, list[str]] = {
    SIGSEGV: ["SEGV_MAPERR", "SEGV_ACCERR", "SEGV_BNDERR", "SEGV_PKUERR"],
    SIGILL: ["ILL_ILLOPC", "ILL_ILLOPN", "ILL_ILLADR", "ILL_ILLTRP", "ILL_PRVOPC"],
    SIGFPE: ["FPE_INTDIV", "FPE_INTOVF", "FPE_FLTDIV", "FPE_FLTOVF", "FPE_FLTUND"],
    SIGBUS: ["BUS_ADRALN", "BUS_ADRERR", "BUS_OBJERR", "BUS_MCEERR_AR", "BUS_MCEERR_AO"],
}
# A general protection fault, for which the processor gives no address.
_SI_KERNEL = 0x80
_NULL_PAGE = 4096
_PASSED_ON = re.compile(r"watchdog thread terminated with exception: (.{1,200})")
_BETWEEN_RANKS = msg(
    "Check the network between the ranks. NCCL_DEBUG=INFO shows the interface in use, and "
    "NCCL_SOCKET_IFNAME or NCCL_IB_DISABLE=1 selects another."
)
# These fault on what their callers hand them.
_RUNTIMES = ("libc.so", "libc-", "libstdc++", "libpython", "python", "ld-")


def explain_fault(case: Case) -> Verdict | None:
    trap = case.trigger
    if trap and trap.number == SIGABRT and case.sent_by_itself(trap):
        return _abort(case, trap)
    if not trap or trap.origin != "fault":
        return None
    fault, signal = _describe(trap), signal_name(trap.number)
    if trap.number == SIGSEGV:
        summary = _crashed(case, fault, _with_address(msg("a segmentation fault"), fault))
        verdict = Verdict("segfault", "observed", summary, [_suspect(fault)])
    elif trap.number == SIGILL:
        summary = _crashed(case, fault, msg("an illegal instruction"))
        advice = msg(
            "Install a build of {package} for this node's CPU (see lscpu), or compile it there. "
            "The current build may be for a newer CPU.",
            package=_owner(fault),
        )
        verdict = Verdict("illegal_instruction", "observed", summary, [advice])
    elif trap.number == SIGFPE:
        by_zero = fault.code == "FPE_INTDIV"
        what = (
            msg("an integer division by zero") if by_zero else msg("an arithmetic error (SIGFPE)")
        )
        advice = msg(
            "Look for an empty batch or a size of zero in the arguments of the last Python line."
        )
        verdict = Verdict("arithmetic_fault", "observed", _crashed(case, fault, what), [advice])
    elif trap.number == SIGBUS:
        verdict = _bus_error(case, fault, trap.trap.file if trap.trap else None)
    else:
        verdict = Verdict("unknown", "unknown", _crashed(case, fault, signal), [_suspect(fault)])
        verdict.missing = [msg("Why the native code caused {signal}.", signal=signal)]
    verdict.basis.append(
        msg(
            "The kernel raised {signal} ({code}) for a fault in the process.",
            signal=signal,
            code=fault.code,
        )
    )
    verdict.ruled_out = verdict.ruled_out or [
        msg("Out of memory, or a signal from another process.")
    ]
    verdict.fault = fault
    return verdict


def _crashed(case: Case, fault: Fault, what: str) -> str:
    where = printable(os.path.basename(fault.module)) if fault.module else msg("native code")
    return msg(
        "{process} crashed in {module}: {fault}.", process=case.title, module=where, fault=what
    )


def _abort(case: Case, sent: Signal) -> Verdict:
    summary = msg("{process} aborted: native code raised SIGABRT.", process=case.title)
    if sent.thread_name:
        summary = msg(
            "{process} aborted: native code raised SIGABRT in thread {thread}.",
            process=case.title,
            thread=printable(sent.thread_name),
        )
    advice = msg(
        "Check the native function that the last Python line calls. It printed no message."
    )
    if case.member.output and case.member.output.lines:
        advice = msg("Look for a failed assertion or a C++ exception in the process's last output.")
    known = known_error_of(case)
    if passed_on := _PASSED_ON.search(uncaught_in_cpp(case)):
        summary = msg(
            '{process} was aborted by NCCL\'s watchdog because of "{error}"',
            process=case.title,
            error=printable(passed_on[1]),
        )
        if re.search(LOST_CONNECTION, passed_on[1]):
            basis = msg("A dead rank causes the same error, but no rank of the job had failed.")
            return Verdict("network_error", "inferred", summary, [_BETWEEN_RANKS], [basis])
    return Verdict(
        "abort",
        "observed",
        summary,
        advice=[(known and known.advice) or advice],
        reason=known.reason if known else None,
        basis=[msg("The process sent itself SIGABRT, as abort() does.")],
        ruled_out=[msg("A signal from another process.")],
    )


def _bus_error(case: Case, fault: Fault, file: FileLocation | None) -> Verdict:
    if (fault.code or "").startswith("BUS_MCEERR"):
        return Verdict(
            "hardware_memory",
            "observed",
            msg(
                "{process} was killed by an uncorrectable error in the node's RAM.",
                process=case.title,
            ),
            advice=[
                msg(
                    "Run the job again on another node. Ask an administrator to check this node's "
                    "RAM (the kernel log, or ras-mc-ctl --errors)."
                )
            ],
            ruled_out=[msg("A bug in the job, or out of memory.")],
        )
    what = _with_address(msg("a bus error"), fault)
    summary = msg("{process} crashed with {fault}.", process=case.title, fault=what)
    verdict = Verdict("bus_error", "observed", summary)
    if not file or fault.code != "BUS_ADRERR":
        verdict.advice = [_suspect(fault)]
        return verdict
    path = printable(file.path)
    if file.offset >= file.size:
        verdict.summary = msg(
            "{process} crashed with a bus error: {path} was truncated to {size} while the process "
            "had it mapped.",
            process=case.title,
            path=path,
            size=size(file.size),
        )
        verdict.advice = [
            msg(
                "Find what rewrites the file during the run, such as another rank or job. Write a "
                "new file and rename it over the old one instead."
            )
        ]
        verdict.ruled_out = [
            msg("A full /dev/shm or disk: the access was past the end of the file.")
        ]
    elif is_shared_memory(file) and file.tmpfs_size:
        return shared_memory_full(case, file)
    else:
        mount = printable(file.mount)
        reason = (
            msg("{mount} is full", mount=mount)
            if file.tmpfs_size
            else msg("{mount} is full or had a read error", mount=mount)
        )
        verdict.summary = msg(
            "{process} crashed with a bus error in the mapped file {path}: {reason}.",
            process=case.title,
            path=path,
            reason=reason,
        )
        verdict.advice = [
            msg("Check df {mount}, and the kernel log for I/O or network errors.", mount=mount)
        ]
        verdict.ruled_out = [msg("A truncated file: the access was within the file.")]
    return verdict


def _with_address(what: str, fault: Fault) -> str:
    if fault.address is None:
        return what
    address = f"{fault.address:#x}"
    if fault.address < _NULL_PAGE:
        address = msg("{address} (a null pointer)", address=address)
    match fault.access:
        case "read":
            return msg("{fault} reading address {address}", fault=what, address=address)
        case "write":
            return msg("{fault} writing to address {address}", fault=what, address=address)
        case "execute":
            return msg("{fault} jumping to address {address}", fault=what, address=address)
    return msg("{fault} at address {address}", fault=what, address=address)


def _owner(fault: Fault) -> str:
    if fault.package:
        return printable(f"{fault.package} {fault.version}")
    return printable(os.path.basename(fault.module)) if fault.module else msg("the native code")


def _suspect(fault: Fault) -> str:
    if not fault.module or os.path.basename(fault.module).startswith(_RUNTIMES):
        return msg(
            "Check that the extension called by the last Python line was built for your versions "
            "of torch, CUDA and Python. The bad pointer probably came from it."
        )
    if fault.package == "torch":
        return msg(
            "Check the arguments of the last Python line, and try a release other than {package}.",
            package=_owner(fault),
        )
    return msg(
        "Check that {package} was built for your versions of torch, CUDA and Python: reinstall "
        "it, or try another release.",
        package=_owner(fault),
    )


def _describe(sent: Signal) -> Fault:
    names = _CODES.get(sent.number, [])
    known = sent.code is not None and 0 < sent.code <= len(names)
    fault = Fault(sent.address, names[sent.code - 1] if sent.code and known else str(sent.code))
    if sent.code == _SI_KERNEL:
        fault = Fault(address=None, code="SI_KERNEL")
    trap = sent.trap
    if not trap or fault.code == "BUS_MCEERR_AO":  # which comes from no instruction
        return fault
    if sent.number in (SIGSEGV, SIGBUS) and fault.address is not None:
        fault.access, fault.file = trap.access, trap.file.path if trap.file else None
    if trap.library:
        code = trap.code or NativeCode()
        fault.module, fault.symbol = trap.library.path, code.symbol
        fault.offset = trap.library.offset if code.address is None else code.address
        fault.package, fault.version = code.package, code.version
    return fault
