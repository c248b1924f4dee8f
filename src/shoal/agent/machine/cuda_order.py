"""A script that prints the UUID of each CUDA device, in CUDA's order.

It runs in a process of its own, because starting CUDA cannot be undone and does not survive a fork.
"""

import ctypes
import uuid


def device_uuids(cuda: ctypes.CDLL) -> list[uuid.UUID]:
    def call(function: str, *arguments: object) -> None:
        if status := getattr(cuda, function)(*arguments):
            raise OSError(f"{function} failed with CUDA error {status}.")

    # Only the second version, in drivers since CUDA 11.4, tells a MIG instance from its card.
    get_uuid = "cuDeviceGetUuid_v2" if hasattr(cuda, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.pointer(count))
    found = []
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.pointer(device), ordinal)
        call(get_uuid, raw, device)
        found.append(uuid.UUID(bytes=raw.raw))
    return found


if __name__ == "__main__":
    print(*device_uuids(ctypes.CDLL("libcuda.so.1")))
