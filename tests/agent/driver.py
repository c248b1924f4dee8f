"""A mock of the NVML driver."""

import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

GIB = 2**30
SWITCH = "switch"  # the far end of an NVLink, at no address that can be seen


@dataclass
class Card:
    uuid: str
    bus: int = 0
    model: str = "A100"
    memory: int | None = 40 * GIB
    hidden: bool = False
    instances: dict = field(default_factory=dict)  # by slot
    instance_id: int = 0
    nvlinks: list = field(default_factory=list)  # the bus at the far end of each, SWITCH, or None if it is down
    levels: dict = field(default_factory=dict)  # of the common PCIe ancestor with the card on each other bus
    pids: list | None = field(default_factory=list)  # with a compute context
    mps_pids: list | None = None
    utilization: int | None = None
    memory_used: int = 0


def named(start, kind="GPU"):
    return f"{kind}-{uuid.UUID(start.ljust(32, '0'))}"


def supported(value, error=pynvml.NVML_ERROR_NOT_SUPPORTED):
    if value is None:
        raise pynvml.NVMLError(error)
    return value


def functions(cards, seen):
    """Stand-ins for the functions of `pynvml`, by name. A handle is the `Card` itself."""

    def far_end(card, link):
        supported(card.nvlinks or None)
        supported(link < len(card.nvlinks) or None, pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return card.nvlinks[link]

    def far_address(card, link):
        return pynvml.nvmlPciInfo_t(bus=supported(None if far_end(card, link) == SWITCH else far_end(card, link)))

    def by_uuid(name):
        devices = [device for card in cards for device in (card, *card.instances.values())]
        return supported(next((each for each in devices if each.uuid == name), None), pynvml.NVML_ERROR_NOT_FOUND)

    def processes(pids):
        return [SimpleNamespace(pid=pid) for pid in supported(pids)]

    table = {
        "Init": lambda: setattr(seen, "open", seen.open + 1),
        "Shutdown": lambda: setattr(seen, "open", seen.open - 1),
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": lambda index: supported(
            None if cards[index].hidden else cards[index], pynvml.NVML_ERROR_NO_PERMISSION
        ),
        "DeviceGetHandleByUUID": by_uuid,
        "DeviceGetPciInfo": lambda card: pynvml.nvmlPciInfo_t(bus=card.bus),
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetName": lambda card: card.model,
        "DeviceGetMemoryInfo": lambda card: pynvml.c_nvmlMemory_t(total=supported(card.memory), used=card.memory_used),
        "DeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=supported(card.utilization)),
        "SystemGetDriverVersion": lambda: "550.54",
        "DeviceGetMigMode": lambda card: supported([1, 1] if card.instances else None),
        "DeviceGetMaxMigDeviceCount": lambda card: 7,
        "DeviceGetMigDeviceHandleByIndex": lambda card, slot: supported(
            card.instances.get(slot), pynvml.NVML_ERROR_NOT_FOUND
        ),
        "DeviceGetGpuInstanceId": lambda instance: instance.instance_id,
        "DeviceGetComputeInstanceId": lambda instance: 0,
        "DeviceGetNvLinkState": lambda card, link: int(far_end(card, link) is not None),
        "DeviceGetNvLinkRemotePciInfo": far_address,
        "DeviceGetNvLinkRemoteDeviceType": lambda card, link: (
            pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
            if far_end(card, link) == SWITCH
            else pynvml.NVML_NVLINK_DEVICE_TYPE_GPU
        ),
        "DeviceGetTopologyCommonAncestor": lambda one, other: supported(
            one.levels.get(other.bus, other.levels.get(one.bus))
        ),
        "DeviceGetComputeRunningProcesses": lambda card: processes(card.pids),
        "DeviceGetMPSComputeRunningProcesses": lambda card: processes(card.mps_pids),
    }
    return {f"nvml{name}": function for name, function in table.items()}
