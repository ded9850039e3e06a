"""The helper that talks to NVML, where any call can hang. It prints one JSON object a line."""

import json
import os
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pynvml as nvml

from rankwatch.model.gpus import Gpu, GpuProcess
from rankwatch.model.xids import pci_address
from rankwatch.sources import proc
from rankwatch.sources.gpu.driver import NO_DRIVER

_THROTTLING = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "heat",
    0x40: "overheating",
    0x80: "power brake",
}
_XID_EVENTS = 0x8
_NVLINKS, _NVLINK_COUNTERS = 18, 4
# NVLink's counters take some ninety calls for each GPU.
_NVLINK_INTERVAL = 30.0
_MAX_PROCESSES = 64
_ABSENT = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)

_user_name = lru_cache(256)(proc.user_name)


def main(interval: float) -> None:
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        absent = error.value in _ABSENT
        return _say(failed=NO_DRIVER if absent else f"NVML failed: {error}", no_driver=absent)
    devices = [_Device(index) for index in range(count)]
    if not devices:
        return _say(failed="NVML lists no GPU")
    events = _subscribe(devices)
    while True:
        began = time.monotonic_ns()
        _say(time=began, gpus=[device.sample().to_dict() for device in devices])
        _relay_events(events, devices, time.monotonic() + interval)


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except nvml.NVMLError:
        return None


class _Device:
    def __init__(self, index: int) -> None:
        self._lost = False
        self._nvlink_errors: int | None = None
        self._nvlink_read = -_NVLINK_INTERVAL
        self.handle = _optional(nvml.nvmlDeviceGetHandleByIndex, index)
        pci = self._ask(nvml.nvmlDeviceGetPciInfo)
        uuid, name = self._ask(nvml.nvmlDeviceGetUUID), self._ask(nvml.nvmlDeviceGetName)
        self.identity = Gpu(index, uuid, pci_address(_text(pci.busId)) if pci else None, name)

    def sample(self) -> Gpu:
        self._lost = False
        gpu = self.identity.replace()
        if memory := self._ask(nvml.nvmlDeviceGetMemoryInfo):
            gpu.total, gpu.used = memory.total, memory.used
        processes = self._ask(nvml.nvmlDeviceGetComputeRunningProcesses)
        if processes is None:  # before driver 510
            processes = self._ask(nvml.nvmlDeviceGetComputeRunningProcesses_v2) or []
        processes += self._ask(nvml.nvmlDeviceGetMPSComputeRunningProcesses) or []
        processes.sort(key=lambda each: -(each.usedGpuMemory or 0))
        gpu.others = [
            _describe(process.pid, process.usedGpuMemory) for process in processes[:_MAX_PROCESSES]
        ]
        if rates := self._ask(nvml.nvmlDeviceGetUtilizationRates):
            gpu.utilization = rates.gpu
        gpu.temperature = self._ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU)
        gpu.power = _watts(self._ask(nvml.nvmlDeviceGetPowerUsage))
        gpu.power_limit = _watts(self._ask(nvml.nvmlDeviceGetEnforcedPowerLimit))
        reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # its name in older drivers
            reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        gpu.throttling = [name for bit, name in _THROTTLING.items() if bit & (reasons or 0)]
        self._read_errors(gpu)
        gpu.lost = self._lost
        return gpu

    def _read_errors(self, gpu: Gpu) -> None:
        gpu.ecc_corrected, gpu.ecc_uncorrected = (
            self._ask(nvml.nvmlDeviceGetTotalEccErrors, kind, nvml.NVML_VOLATILE_ECC)
            for kind in (
                nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
                nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            )
        )
        if rows := self._ask(nvml.nvmlDeviceGetRemappedRows):
            gpu.remapped_rows = rows[0] + rows[1]
            gpu.remapping_pending, gpu.remapping_failed = bool(rows[2]), bool(rows[3])
        gpu.pcie_replays = self._ask(nvml.nvmlDeviceGetPcieReplayCounter)
        if time.monotonic() - self._nvlink_read >= _NVLINK_INTERVAL:
            self._nvlink_read = time.monotonic()
            counts = [
                self._ask(nvml.nvmlDeviceGetNvLinkErrorCounter, link, counter)
                for link in range(_NVLINKS)
                if self._ask(nvml.nvmlDeviceGetNvLinkState, link)
                for counter in range(_NVLINK_COUNTERS)
            ]
            known = [count for count in counts if count is not None]
            self._nvlink_errors = sum(known) if known else None
        gpu.nvlink_errors = self._nvlink_errors

    def _ask(self, call: Callable[..., Any], *arguments: object) -> Any:
        """Calls NVML. Returns None for what this GPU or driver does not support."""
        if self.handle is None or self._lost:
            return None
        try:
            return call(self.handle, *arguments)
        except nvml.NVMLLibraryMismatchError:
            return None
        except nvml.NVMLError as error:
            self._lost = error.value == nvml.NVML_ERROR_GPU_IS_LOST
            return None


def _subscribe(devices: list[_Device]) -> Any:
    events = _optional(nvml.nvmlEventSetCreate)
    for device in devices if events is not None else ():
        if device.handle is not None:
            _optional(nvml.nvmlDeviceRegisterEvents, device.handle, _XID_EVENTS, events)
    return events


def _relay_events(events: Any, devices: list[_Device], until: float) -> None:
    while (left := until - time.monotonic()) > 0:
        event = events is not None and _optional(nvml.nvmlEventSetWait_v2, events, int(left * 1000))
        if not event:
            time.sleep(max(until - time.monotonic(), 0))
            return
        for device in devices:
            # Handles are pointers, and the driver need not be asked which GPU one is.
            if device.handle is not None and bytes(device.handle) == bytes(event.device):
                _say(time=time.monotonic_ns(), xid=event.eventData, pci=device.identity.pci)


def _describe(pid: int, used: int | None) -> GpuProcess:
    found = proc.stat(pid)
    process = proc.process(found) if found else None
    if not process:
        return GpuProcess(pid, used)
    return GpuProcess(pid, used, process.comm, _user_name(process.uid))


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _text(value: bytes | str) -> str:
    return os.fsdecode(value)
