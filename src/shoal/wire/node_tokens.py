"""Signing and checking node tokens, with a key that only the head and that node's agent know."""

import hmac

import msgspec

from shoal.model.messages.applications import NodeKey, NodeToken


def sign(key: NodeKey, application: str, node: str) -> NodeToken:
    signed = msgspec.msgpack.encode((application, node, key.serial))
    return NodeToken(application, node, key.serial, hmac.digest(key.secret, signed, "sha256"))


def is_signed(token: NodeToken, key: NodeKey, application: str, node: str) -> bool:
    return hmac.compare_digest(token.signature, sign(key, application, node).signature)
