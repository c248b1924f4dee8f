"""Users' values as they travel and are kept.

An encoded value is either the value itself, if it is small, immutable and built in, or a tuple: the pickle, its
out-of-band buffers, the refs inside it, and its place in shared memory. In a large value the first two are empty, the
place says where they lie (`shoal.runtime.places`), and the last ref stands for that range. The buffers are a
list, even an empty one, if each reader must get its own, and otherwise a tuple.
"""

from __future__ import annotations

import contextlib
import copyreg
import marshal
import pickle
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType, MethodDescriptorType, NoneType, SimpleNamespace
from typing import Any

import cloudpickle

from shoal.client.session import Session
from shoal.model import ids
from shoal.runtime import arrays, current, tensors
from shoal.runtime.failures import Failure, revive
from shoal.runtime.objects import Objects, Ref
from shoal.runtime.places import STORED
from shoal.runtime.refs import ObjectRef
from shoal.runtime.stock import Stock
from shoal.runtime.transfers import Transfers
from shoal.runtime.writable import Writable
from shoal.store.views import Views, blob_size

LARGE = 100 * 1024
_LARGE_WRITABLE = 160 * 1024  # its reader copies it anyway, and up to here a socket is quicker than asking for a range
_WORTH_FOLLOWING = 2**20
_FEW_BUFFERS = 8  # in one value, beyond which small arrays share one
SCALARS = frozenset({int, float, bool, NoneType})

Coder = Callable[[Any], Any]
coders: dict[type, tuple[Coder, Coder]] = {}


def register_class(cls: type, serializer: Coder | None = None, deserializer: Coder | None = None) -> None:
    """Give a class its own encoding or, with neither function, send the class and its module by value.

    No class needs this to be passed. `serializer` turns an instance into anything that can be pickled, and
    `deserializer` turns that back. By value suits a module that workers cannot import.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_class() takes a class, not {cls!r}.")
    if serializer and deserializer:
        coders[cls] = serializer, deserializer
    elif serializer or deserializer:
        raise ValueError("register_class() needs both serializer and deserializer, or neither.")
    else:
        coders.pop(cls, None)
        if module := sys.modules.get(cls.__module__):
            cloudpickle.register_pickle_by_value(module)


def _restore(cls: type, coder: tuple[Coder, Coder], state: object) -> Any:
    coders.setdefault(cls, coder)  # so that it can be sent on from here
    return coder[1](state)


class _Loading(threading.local):
    refs: tuple[Ref, ...] = ()


_loading = _Loading()


def _ref_at(place: int) -> Ref:
    return _loading.refs[place]


# Classes that travel by value. Those defined here keep their attributes and methods when a copy comes back.
_defined_here: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def _fill_class(cls: type, filling: tuple[Callable[[type, Any], None], Any]) -> None:
    if not _defined_here.setdefault(cls, False):
        fill, state = filling
        fill(cls, state)


def _reduce_class(cls: type, reduced: Any) -> Any:
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    _defined_here.setdefault(cls, True)
    make, args, state, _, _, fill = reduced
    return make, args, (fill, state), None, None, _fill_class


def _array_kind() -> Any:
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def _reduce_arrow(arrow: Any, array: Any) -> Any:
    """Arrow pickles a slice with all the buffers that it was cut from."""
    with contextlib.suppress(arrow.ArrowException):  # not every type can be measured
        if array.get_total_buffer_size() > 2 * array.nbytes + 1024:
            return arrow.concat_arrays([array]).__reduce__()
    return NotImplemented


def _own_reducer(kind: Any) -> Coder | None:
    """What `pickle` would come to call for a built-in kind, after look-ups that take a third of its time."""
    if kind in copyreg.dispatch_table or kind.__dictoffset__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return None
    reduce = kind.__reduce__
    return reduce if type(reduce) is MethodDescriptorType and reduce is not object.__reduce__ else None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = copyreg.dispatch_table  # cloudpickle's is a `ChainMap`, which costs a microsecond for each object

    def __init__(self) -> None:
        self.ordinary: dict[type, Coder | None] = {}  # kinds in this value that need no second look
        self.pieces: list[Any] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.refs: list[Ref] = []
        self.private = False  # whether each reader must get buffers of its own
        self.reducer: Coder | None = None
        self._slab: arrays.Slab | None = None
        super().__init__(SimpleNamespace(write=self.pieces.append), 5, self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in self.ordinary:
            reduce = self.ordinary[kind]
            return reduce(value) if reduce else NotImplemented
        return self._reduce_unusual(kind, value)

    def _reduce_unusual(self, kind: type, value: Any) -> Any:
        if kind is ObjectRef:
            current.of(value)
            self.refs.append(value)
            return _ref_at, (len(self.refs) - 1,)
        if self.reducer and (reduced := self.reducer(value)) is not NotImplemented:
            return reduced
        if kind in coders:
            return _restore, (kind, coders[kind], coders[kind][0](value))
        if kind is _array_kind():
            if not self.reducer:
                self.ordinary[kind] = self._reduce_array
            return self._reduce_array(value)
        if kind is CodeType:
            # cloudpickle would drop the file's name, and with it the source lines of remote tracebacks.
            return marshal.loads, (marshal.dumps(value),)
        if (arrow := sys.modules.get("pyarrow")) and issubclass(kind, getattr(arrow, "Array", ())):
            return _reduce_arrow(arrow, value)
        if (torch := sys.modules.get("torch")) and issubclass(kind, getattr(torch, "Tensor", ())):
            self.private = True
            return tensors.reduce(value)
        if kind is not FunctionType and not issubclass(kind, type):
            if reduce := cloudpickle.Pickler.dispatch_table.maps[0].get(kind):
                return reduce(value)
            if not self.reducer:
                self.ordinary[kind] = _own_reducer(kind)
            return NotImplemented
        if value is _ref_at or value is arrays.rebuild:
            return NotImplemented
        reduced = cloudpickle.Pickler.reducer_override(self, value)
        return _reduce_class(value, reduced) if issubclass(kind, type) else reduced

    def _reduce_array(self, array: Any) -> Any:
        if len(self.buffers) < _FEW_BUFFERS or not (0 < array.nbytes <= arrays.SMALL and arrays.is_plain(array)):
            return arrays.reduce(array, writable=self.private)
        if self._slab is None:
            self._slab = arrays.Slab(len(self.buffers))
        return self._slab.add(array)

    def raw_buffers(self) -> list[memoryview]:
        buffers = [buffer.raw() for buffer in self.buffers]
        if self._slab:
            buffers[self._slab.place] = memoryview(b"".join(self._slab.pieces))
        return buffers

    def reset(self) -> None:
        self.clear_memo()
        self.reducer = self._slab = None
        self.pieces.clear()
        self.buffers.clear()
        self.refs.clear()
        self.ordinary.clear()
        self.globals_ref.clear()


def holder_of_most(values: Iterable[Any]) -> bytes | None:
    """The node that has the most bytes of these encoded values, if that is enough to be worth running beside."""
    held: Counter[bytes] = Counter()
    for value in values:
        if type(value) is tuple and value[3]:
            held[value[2][-1].binary()[ids.NODE]] += sum(value[3][1])
    return next((node for node, size in held.most_common(1) if size >= _WORTH_FOLLOWING), None)


class Values:
    """Never call these inside `reactor.run`: they run users' code, and may wait for the agent."""

    def __init__(self, session: Session, objects: Objects, views: Views) -> None:
        self._stock = Stock(session, objects)
        self.views = views
        self._picklers: list[_Pickler] = []
        self.transfers = Transfers(session, objects)

    def encode(self, value: Any, *, inline: bool = False) -> Any:
        """A copy that later changes to the value do not reach. With `inline`, it uses no shared memory."""
        kind, large, reducer = type(value), LARGE, None
        if private := kind is Writable:
            kind, large, reducer, value = type(value.value), _LARGE_WRITABLE, value.reducer, value.value
        if kind in SCALARS or ((kind is str or kind is bytes) and len(value) < large):
            return value
        if kind is _array_kind() and not reducer and kind not in coders and arrays.is_plain(value):
            header = arrays.header(value.dtype.char, value.shape)
            if value.nbytes < large or inline:
                return header, [value.tobytes()] if private else (value.tobytes(),), (), None
            return self._store([header], [pickle.PickleBuffer(value).raw()], (), private)
        try:
            pickler = self._picklers.pop()
        except IndexError:
            pickler = _Pickler()
        pickler.private, pickler.reducer = private, reducer
        pickler.dump(value)
        pieces, refs = pickler.pieces, tuple(pickler.refs)
        length = len(pieces[0]) if len(pieces) == 1 else sum(map(len, pieces))
        if length < large and not pickler.buffers:
            encoded: Any = b"".join(pieces), (), refs, None
        else:
            buffers = pickler.raw_buffers()
            private = pickler.private and bool(buffers)
            if length + sum(map(len, buffers)) < large or inline:
                encoded = b"".join(pieces), (list if private else tuple)(map(bytes, buffers)), refs, None
            else:
                encoded = self._store(pieces, buffers, refs, private)
        pickler.reset()
        if length < 4096:  # a pickler's memo never shrinks, and a large one is slow to clear
            self._picklers.append(pickler)
        return encoded

    def _store(self, pieces: list[Any], buffers: Sequence[memoryview], refs: tuple[Ref, ...], private: bool) -> Any:
        sizes = (sum(map(len, pieces)), *map(len, buffers))
        blob, offset, room = self._stock.take(needed := blob_size(sizes))
        padding = bytes(room - needed)  # a blob's size is that of its parts, and a pickle ignores a buffer too many
        sizes += (len(padding),)
        self.views.write(blob.binary(), offset, pieces, [*buffers, padding])
        return b"", [] if private else (), (*refs, blob), (offset, sizes, "", STORED)

    def decode(self, encoded: Any) -> Any:
        if type(encoded) is not tuple:
            return encoded
        data, buffers, refs, place = encoded
        if private := type(buffers) is list:
            buffers = [memoryview(bytearray(buffer)) for buffer in buffers]
        if not refs:
            return pickle.loads(data, buffers=buffers)
        if place:
            if (found := self.transfers.locate(encoded)) is None:
                return self.open(*self.transfers.gather([encoded], None))
            blob, offset = found
            read = self.views.read_private if private else self.views.read
            data, *buffers = read(blob.binary(), offset, place[1], keep=blob)
        outer, _loading.refs = _loading.refs, refs
        try:
            return pickle.loads(data, buffers=buffers)
        finally:
            _loading.refs = outer

    def open(self, encoded: Any) -> Any:
        """What `get` gives for a ref's value."""
        kind = type(encoded)
        if kind is tuple:
            return self.decode(encoded)
        if kind is Failure:
            raise revive(encoded, self.decode)
        return encoded

    def encode_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, list[Ref]]:
        """The encoded arguments, with top-level refs left in place, and those refs."""
        encoded, refs = [], []
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is ObjectRef:
                current.of(value)
                refs.append(value)
            elif kind not in SCALARS:
                value = self.encode(value)
            encoded.append(value)
        if kwargs:
            return tuple(encoded[: len(args)]), dict(zip(kwargs, encoded[len(args) :], strict=True)), refs
        return tuple(encoded), None, refs
