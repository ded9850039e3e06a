"""Loads as much of the compiled probes as the kernel's verifier accepts."""

import contextlib
import errno
import logging
import os

from rankwatch.model.messages import msg
from rankwatch.sources.base import TierUnavailable
from rankwatch.sources.bpf import call_probes, prerequisites, syscalls
from rankwatch.sources.bpf.bcc import programs
from rankwatch.sources.bpf.bcc.buffers import PerfBuffers, RingBuffer
from rankwatch.sources.bpf.bcc.compiling import Bytecode, compile_probes
from rankwatch.sources.bpf.bcc.programs import Features, find_features
from rankwatch.sources.bpf.bcc.self_check import SELF_CHECK_PROBE, reads_this_process_rightly
from rankwatch.sources.bpf.loader import (
    COLLECTIVE_PROBES,
    GROUP_PROBE,
    OPTIONAL_PROBES,
    POLLING_PROBE,
    REQUIRED_PROBES,
    EventBuffer,
    Link,
    Probes,
)
from rankwatch.sources.bpf.map_sizes import entries_for
from rankwatch.sources.bpf.syscalls import Map, create_map

log = logging.getLogger(__name__)

_ESSENTIAL = (SELF_CHECK_PROBE, *REQUIRED_PROBES)
_OPTIONAL = (*OPTIONAL_PROBES, GROUP_PROBE, *COLLECTIVE_PROBES)
_ON_FUNCTIONS = (*_OPTIONAL, *call_probes.PROGRAMS["kprobes"])
# What to give up, in this order, until the verifier accepts a program. Each subprogram is replaced
# by its own answer for "cannot be told".
_SACRIFICES: tuple[tuple[str, dict[str, int]], ...] = (
    ("line numbers, and stacks in hidden pages", {"line_of": -1, "hidden_page_address": 0}),
    ("Python stacks", {"frame_in_interpreter": -1, "append_frames": 0, "script_state": 0}),
    ("open files and the places of faults", {"note_descriptor": 0, "nearest_mapping": 0}),
)
_UP_TO_STACKS = 2


def load_probes() -> "BccProbes":
    if reason := prerequisites.why_probes_are_refused():
        raise TierUnavailable(reason)
    features = find_features()
    if not features.bounded_loops:
        raise TierUnavailable(msg("this kernel's eBPF has no loops (added in Linux 5.3)"))
    probes = BccProbes(compile_probes(features), features)
    try:
        probes.load()
        if not reads_this_process_rightly(probes):
            raise OSError(
                errno.EINVAL, msg("the installed kernel headers do not match the running kernel")
            )
    except OSError as error:
        probes.close()
        raise TierUnavailable(error.strerror) from None
    for name in OPTIONAL_PROBES:
        with contextlib.suppress(OSError):
            probes.attach(name)
    return probes


class BccProbes(Probes):
    def __init__(self, bytecode: Bytecode, features: Features) -> None:
        super().__init__()
        self._bytecode, self._features = bytecode, features
        self._maps: dict[str, int] = {}
        self._programs: dict[str, int] = {}
        # Where each call is verified anew, even a short walk of a stack takes it too long.
        self._given_up = () if features.global_subprograms else _SACRIFICES[:_UP_TO_STACKS]

    def load(self) -> None:
        for name, shape in self._bytecode.maps.items():
            self.entries[name] = entries_for(name, shape.kind, shape.entries)
            try:
                self._maps[name] = create_map(
                    *shape._replace(entries=self.entries[name]), name=name
                )
            except OSError as error:
                raise OSError(
                    error.errno,
                    msg("cannot create the map {name}: {reason}", name=name, reason=error.strerror),
                ) from None
        self.call_kind = call_probes.kinds_to_try(has_fexit=False)[-1]
        for_calls = filter(self._bytecode.has, call_probes.PROGRAMS[self.call_kind])
        for name in (*_ESSENTIAL, *for_calls, POLLING_PROBE, *_OPTIONAL):
            try:
                self._programs[name] = self._load_most_of(name)
            except OSError as error:
                refusal = msg(
                    "the kernel refuses {probe}: {reason}", probe=name, reason=error.strerror
                )
                if name in _ESSENTIAL:
                    raise OSError(
                        error.errno, msg("{problem} (RANKWATCH_DEBUG=1 shows why)", problem=refusal)
                    ) from None
                log.warning("%s", refusal)
        self.reads_stacks = len(self._given_up) < _UP_TO_STACKS
        if self._given_up:
            missing = "; ".join(what for what, _ in self._given_up)
            log.warning("to suit this kernel's verifier, it goes without: %s", missing)

    def map(self, name: str) -> Map:
        return Map(self._maps[name])

    def open_events(self) -> EventBuffer:
        kind = RingBuffer if self._features.ring_buffer else PerfBuffers
        return kind(self.map("events"), self._bytecode.maps["events"].entries)

    def attach(self, name: str) -> Link:
        program = self._descriptor_of(name)
        place = (POLLING_PROBE if name == SELF_CHECK_PROBE else name).removeprefix("on_")
        attach = programs.to_kernel_function if name in _ON_FUNCTIONS else programs.to_tracepoint
        try:
            return self._keep(Link(attach(program, place), is_descriptor=True))
        except OSError as error:
            raise OSError(
                error.errno,
                msg("cannot attach {probe}: {reason}", probe=name, reason=error.strerror),
            ) from None

    def attach_to_function(self, name: str, path: str, offset: int, pid: int) -> Link:
        link = programs.to_user_function(self._descriptor_of(name), path, offset, pid)
        return self._keep(Link(link, is_descriptor=True))

    def close(self) -> None:
        super().close()
        for descriptors in (self._programs, self._maps):
            while descriptors:
                os.close(descriptors.popitem()[1])

    def _descriptor_of(self, program: str) -> int:
        if program not in self._programs:
            raise OSError(errno.ENOENT, msg("{probe} is not loaded", probe=program))
        return self._programs[program]

    def _load_most_of(self, name: str) -> int:
        given_up = self._given_up
        while True:
            stubs = {offset: value for _, more in given_up for offset, value in more.items()}
            try:
                program = self._load(name, stubs)
            except OSError:
                if given_up == _SACRIFICES:
                    raise
                given_up = _SACRIFICES[: len(given_up) + 1]
            else:
                self._given_up = given_up
                return program

    def _load(self, name: str, stubs: dict[str, int]) -> int:
        code, subprograms = self._bytecode.link(name, self._maps, stubs)
        return programs.load(
            code,
            subprograms if self._features.global_subprograms else (),
            programs.KPROBE if name in _ON_FUNCTIONS else programs.RAW_TRACEPOINT,
            syscalls.ATTACH_TYPE if name == COLLECTIVE_PROBES[1] else 0,
            name,
        )
