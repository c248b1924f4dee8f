"""Signing and checking node tokens, with a key that only the head and that node's agent know.

`hmac` is imported on use: it is slow to load, and most embedded clusters never see a token.
"""

import msgspec

from shoal.model.messages.applications import NodeKey, NodeToken


def sign(key: NodeKey, application: str, node: str) -> NodeToken:
    import hmac

    signed = msgspec.msgpack.encode((application, node, key.serial))
    return NodeToken(application, node, key.serial, hmac.digest(key.secret, signed, "sha256"))


def is_signed(token: NodeToken, key: NodeKey, application: str, node: str) -> bool:
    return same_secret(token.signature, sign(key, application, node).signature)


def same_secret(one: bytes, other: bytes) -> bool:
    import hmac

    return hmac.compare_digest(one, other)
