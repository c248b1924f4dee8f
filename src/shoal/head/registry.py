"""What the head keeps on disk: its authority, the join tokens and the nodes that have been let in."""

import hashlib
import hmac
import json
import re
import secrets
import time
from collections.abc import Callable

from shoal.head.authority import issue, new_authority
from shoal.head.journal import Journal, Statement
from shoal.model.errors import AccessError, ConfigError
from shoal.model.messages.cluster import Credentials
from shoal.model.messages.services import Enrol, TokenInfo
from shoal.model.text import shown
from shoal.model.tokens import Token, fingerprint

_SCHEMA = """
CREATE TABLE IF NOT EXISTS authority (certificate BLOB NOT NULL, key BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS tokens (
    id TEXT PRIMARY KEY, digest BLOB NOT NULL, issuer TEXT NOT NULL, accounts TEXT NOT NULL, expires REAL NOT NULL
);
CREATE TABLE IF NOT EXISTS enrolled (name TEXT PRIMARY KEY, serial INTEGER NOT NULL, issuer TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS revoked (serial INTEGER PRIMARY KEY)
"""


def _accounts(text: str) -> tuple[str, ...] | None:
    return None if (listed := json.loads(text)) is None else tuple(listed)


class Registry:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        journal.define(_SCHEMA)
        if not journal.query("SELECT 1 FROM authority"):
            made = new_authority()
            journal.execute_now([("INSERT INTO authority VALUES (?, ?)", (made.certificate, made.key))])
        ((certificate, key),) = journal.query("SELECT certificate, key FROM authority")
        self.authority = Credentials(certificate, certificate, key)

    def create_token(self, issuer: str, accounts: tuple[str, ...] | None, lifetime: float) -> Token:
        token = Token(secrets.token_hex(4), fingerprint(self.authority.certificate), secrets.token_bytes(20))
        row = token.id, hashlib.sha256(token.secret).digest(), issuer, json.dumps(accounts), time.time() + lifetime
        self._journal.execute_now(
            [
                ("DELETE FROM tokens WHERE expires < ?", (time.time(),)),
                ("INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", row),
            ]
        )
        return token

    def tokens(self) -> list[TokenInfo]:
        rows = self._journal.query("SELECT id, issuer, accounts, expires FROM tokens WHERE expires > ?", time.time())
        return [TokenInfo(id, issuer, _accounts(accounts), expires) for id, issuer, accounts, expires in rows]

    def revoke_token(self, id: str) -> None:
        self._journal.execute_now([("DELETE FROM tokens WHERE id = ?", (id,))])

    def enrol(self, request: Enrol, may_replace: Callable[[str, str], bool]) -> Credentials:
        """`may_replace` is given the token's issuer and that of the node that has this name."""
        query = "SELECT digest, issuer, accounts FROM tokens WHERE id = ? AND expires > ?"
        token = next(iter(self._journal.query(query, request.token, time.time())), None)
        if token is None or not hmac.compare_digest(token[0], hashlib.sha256(request.secret).digest()):
            raise AccessError("The token has expired or been revoked. Make another with `shoal token create`.")
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", request.name, re.ASCII):
            raise ConfigError(
                f"A node's name has up to 64 letters, digits, dots and dashes, unlike {shown(request.name)}."
            )
        if (owner := self.issuer_of(request.name)) is not None and not may_replace(token[1], owner):
            raise AccessError(f"The cluster already has a node called {request.name}. Choose another with --name.")
        credentials, serial = issue(self.authority, "node", request.name, _accounts(token[2]))
        enrolment = "INSERT INTO enrolled VALUES (?, ?, ?)", (request.name, serial, token[1])
        self._journal.execute_now([*_expulsion(request.name), enrolment])
        return credentials

    def issuer_of(self, node: str) -> str | None:
        """Who issued the token that let a node in."""
        rows = self._journal.query("SELECT issuer FROM enrolled WHERE name = ?", node)
        return rows[0][0] if rows else None

    def is_member(self, node: str, serial: int) -> bool:
        return bool(self._journal.query("SELECT 1 FROM enrolled WHERE name = ? AND serial = ?", node, serial))

    def remove_node(self, node: str) -> None:
        self._journal.execute_now(_expulsion(node))

    def revoked(self) -> list[int]:
        return [serial for (serial,) in self._journal.query("SELECT serial FROM revoked")]


def _expulsion(node: str) -> list[Statement]:
    return [
        ("INSERT INTO revoked SELECT serial FROM enrolled WHERE name = ?", (node,)),
        ("DELETE FROM enrolled WHERE name = ?", (node,)),
    ]
