"""Join tokens. One pins the cluster's authority, so that its secret is shown only to the real head."""

import base64
import hashlib
import re
from typing import NamedTuple

from shoal.model.errors import ConfigError


def fingerprint(authority: bytes) -> bytes:
    return hashlib.sha256(authority).digest()[:20]


class Token(NamedTuple):
    id: str  # not secret
    pin: bytes
    secret: bytes

    def text(self) -> str:
        return f"{self.id}.{base64.b32encode(self.pin + self.secret).decode().lower()}"

    @classmethod
    def parse(cls, text: str) -> "Token":
        if not (found := re.fullmatch(r"([0-9a-f]{8})\.([a-z2-7]{64})", text.strip().lower())):
            raise ConfigError("That is not a whole join token. Copy it again, or make one with `shoal token create`.")
        raw = base64.b32decode(found[2].upper())
        return cls(found[1], raw[:20], raw[20:])
