"""Seeded messages that have the right shape and any content, as a faulty or outdated peer might send them."""

import math
from random import Random

import msgspec
from msgspec import inspect

from shoal.model.resources import UNIT

INTEGERS = 0, 0, 1, 1, 2, 3, -1, 7, UNIT, UNIT, UNIT // 2, 3 * UNIT // 2, -UNIT, 2**31, 2**63 - 1, -(2**63), 2**64 - 1
FLOATS = 0.0, 0.5, 1.0, -1.0, 1e300, math.inf, -math.inf, math.nan
TEXTS = "", "", "", "a", "b", "default", "CPU", "GPU", "1", "1_0", "\x1b[2J", "../..", "\0", "é" * 3000


def all_kinds(kind):
    return [found for each in kind.__subclasses__() for found in (each, *all_kinds(each))]


class Nonsense:
    """`known` has the ids and numbers that mean something to the receiver."""

    def __init__(self, seed, known):
        self.random = Random(seed)
        self.known = known

    def payload(self, kinds, ticket=0):
        return msgspec.msgpack.encode((ticket, self.value(inspect.type_info(self.random.choice(kinds)))))

    def value(self, shape):
        choice, random = self.random.choice, self.random
        match shape:
            case inspect.StructType():
                fields = {
                    field.encode_name: field.default
                    if field.default is not msgspec.NODEFAULT and random.random() < 0.7
                    else self.value(field.type)
                    for field in shape.fields
                }
                return [*filter(None, [shape.tag]), *fields.values()] if shape.array_like else fields
            case inspect.UnionType():
                return self.value(choice(shape.types))
            case inspect.TupleType():
                return [self.value(item) for item in shape.item_types]
            case inspect.CollectionType():
                return [self.value(shape.item_type) for _ in range(choice((0, 0, 1, 1, 2, 5)))]
            case inspect.DictType():
                return {self.value(shape.key_type): self.value(shape.value_type) for _ in range(choice((0, 0, 1, 2)))}
            case inspect.IntType():
                return choice([*INTEGERS, *(each for each in self.known if isinstance(each, int))])
            case inspect.BytesType():
                id = choice([each for each in self.known if isinstance(each, bytes)])
                return choice((id, id, id + bytes([0] * 5 + [random.randrange(4)]), id + bytes(10), b"", id[:7]))
            case inspect.FloatType():
                return choice(FLOATS)
            case inspect.StrType():
                return choice(TEXTS)
            case inspect.BoolType():
                return choice((True, False))
            case inspect.EnumType():
                return choice(list(shape.cls))
            case inspect.LiteralType():
                return choice(shape.values)
        return None
