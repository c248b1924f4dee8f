"""What a node offers."""

from msgspec import Struct

from shoal.model.resources import Resources


class Gpu(Struct, frozen=True):
    id: int | str  # what `get_gpu_ids` gives: an index, or a UUID that the inherited CUDA_VISIBLE_DEVICES named
    selector: str  # what names this card in a worker's CUDA_VISIBLE_DEVICES
    model: str = ""
    memory: int = 0  # bytes; 0 if unknown


class NodeSpec(Struct, frozen=True):
    name: str
    resources: Resources  # its `gpus` is one UNIT for each of `gpus`
    gpus: tuple[Gpu, ...] = ()  # a lease names its cards by their places here
    rack: str = ""
    partition: str = ""
    labels: dict[str, str] = {}
