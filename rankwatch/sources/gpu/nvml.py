"""The helper that talks to NVML, where any call can hang. It prints one JSON object a line."""

import json
import os
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pynvml as nvml

from rankwatch.model.gpu_evidence import mig_instance
from rankwatch.model.gpus import Gpu, GpuProcess
from rankwatch.model.xids import pci_address
from rankwatch.sources import proc
from rankwatch.sources.gpu.driver import addresses_of

_THROTTLING = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "heat",
    0x40: "overheating",
    0x80: "power brake",
}
_XID_EVENTS = 0x8
_NO_ATTACH = 0x2
_NVLINKS, _NVLINK_COUNTERS = 18, 4
# NVLink's counters take some ninety calls for each GPU.
_NVLINK_INTERVAL = 30.0
_MAX_PROCESSES = 64
_ABSENT = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)

_user_name = lru_cache(256)(proc.user_name)


def main(interval: float, files: list[str] | None = None) -> None:
    """Samples the GPUs with these device files, or all."""
    try:
        devices = _open_only(addresses_of(files)) if files else []
        if not devices:
            nvml.nvmlInit()
            devices = [
                _Device(index, _optional(nvml.nvmlDeviceGetHandleByIndex, index))
                for index in range(nvml.nvmlDeviceGetCount())
            ]
    except nvml.NVMLError as error:
        return _say(failed=str(error), no_driver=error.value in _ABSENT)
    if not devices:
        return _say(failed=None)
    events = _subscribe(devices)
    while True:
        began = time.monotonic_ns()
        _say(time=began, gpus=[device.sample().to_dict() for device in devices])
        _relay_events(events, devices, time.monotonic() + interval)


def _open_only(addresses: list[str]) -> "list[_Device]":
    """Opens these GPUs and no other, leaving out any that fails. Returns none if all do."""
    if not addresses:
        return []
    _optional(nvml.nvmlInitWithFlags, _NO_ATTACH)
    devices = list(filter(None, map(_open, addresses)))
    if not devices:
        _optional(nvml.nvmlShutdown)
    return devices


def _open(address: str) -> "_Device | None":
    try:
        handle = nvml.nvmlDeviceGetHandleByPciBusId(address)
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_GPU_IS_LOST:
            return None
        device = _Device(None, None)
        device.identity = Gpu(None, pci=pci_address(address), lost=True)
        return device
    return _Device(_optional(nvml.nvmlDeviceGetIndex, handle), handle)


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except nvml.NVMLError:
        return None


class _Device:
    def __init__(self, index: int | None, handle: Any) -> None:
        self._lost = False
        self._nvlink_errors: int | None = None
        self._nvlink_read = -_NVLINK_INTERVAL
        self.handle = handle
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
        gpu.others = [_describe(process) for process in processes[:_MAX_PROCESSES]]
        if rates := self._ask(nvml.nvmlDeviceGetUtilizationRates):
            gpu.utilization = rates.gpu
        gpu.temperature = self._ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU)
        gpu.clock = self._ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM)
        gpu.power = _watts(self._ask(nvml.nvmlDeviceGetPowerUsage))
        gpu.power_limit = _watts(self._ask(nvml.nvmlDeviceGetEnforcedPowerLimit))
        reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # its name in older drivers
            reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        gpu.throttling = [name for bit, name in _THROTTLING.items() if bit & (reasons or 0)]
        self._read_errors(gpu)
        gpu.lost |= self._lost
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
                _say(
                    time=time.monotonic_ns(),
                    xid=event.eventData,
                    pci=device.identity.pci,
                    instance=mig_instance(event.gpuInstanceId),
                )


def _describe(listed: Any) -> GpuProcess:
    entry = GpuProcess(
        listed.pid, listed.usedGpuMemory, instance=mig_instance(listed.gpuInstanceId)
    )
    found = proc.stat(listed.pid)
    process = proc.process(found) if found else None
    return entry.replace(name=process.comm, user=_user_name(process.uid)) if process else entry


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _text(value: bytes | str) -> str:
    return os.fsdecode(value)
