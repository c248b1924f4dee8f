"""What the head keeps on disk: its authority, the join tokens and the nodes that have been let in."""

import hashlib
import hmac
import json
import re
import secrets
import sqlite3
import time
from collections.abc import Callable

from shoal.head.authority import issue, new_authority
from shoal.model.errors import AccessError, ConfigError
from shoal.model.messages.cluster import Credentials
from shoal.model.messages.services import Enrol, TokenInfo
from shoal.model.text import shown
from shoal.model.tokens import Token, fingerprint

FORMAT = 1

_SCHEMA = f"""
CREATE TABLE authority (certificate BLOB NOT NULL, key BLOB NOT NULL);
CREATE TABLE tokens (
    id TEXT PRIMARY KEY, digest BLOB NOT NULL, issuer TEXT NOT NULL, accounts TEXT NOT NULL, expires REAL NOT NULL
);
CREATE TABLE nodes (number INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, serial INTEGER, issuer TEXT NOT NULL);
CREATE TABLE revoked (serial INTEGER PRIMARY KEY);
PRAGMA user_version = {FORMAT};
"""


def _accounts(text: str) -> tuple[str, ...] | None:
    return None if (listed := json.loads(text)) is None else tuple(listed)


class Registry:
    def __init__(self, path: str) -> None:
        self._db = db = sqlite3.connect(path)
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise ConfigError(f"{path} is in format {version}, and this Shoal knows {FORMAT}. Upgrade Shoal.")
        db.execute("PRAGMA journal_mode = WAL")
        if not version:
            made = new_authority()
            with db:
                db.executescript(f"BEGIN; {_SCHEMA}")
                db.execute("INSERT INTO authority VALUES (?, ?)", (made.certificate, made.key))
        certificate, key = db.execute("SELECT certificate, key FROM authority").fetchone()
        self.authority = Credentials(certificate, certificate, key)

    def close(self) -> None:
        self._db.close()

    def create_token(self, issuer: str, accounts: tuple[str, ...] | None, lifetime: float) -> Token:
        token = Token(secrets.token_hex(4), fingerprint(self.authority.certificate), secrets.token_bytes(20))
        row = token.id, hashlib.sha256(token.secret).digest(), issuer, json.dumps(accounts), time.time() + lifetime
        with self._db as db:
            db.execute("DELETE FROM tokens WHERE expires < ?", (time.time(),))
            db.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", row)
        return token

    def tokens(self) -> list[TokenInfo]:
        rows = self._db.execute("SELECT id, issuer, accounts, expires FROM tokens WHERE expires > ?", (time.time(),))
        return [TokenInfo(id, issuer, _accounts(accounts), expires) for id, issuer, accounts, expires in rows]

    def revoke_token(self, id: str) -> None:
        with self._db as db:
            db.execute("DELETE FROM tokens WHERE id = ?", (id,))

    def enrol(self, request: Enrol, may_replace: Callable[[str, str], bool]) -> Credentials:
        """`may_replace` is given the token's issuer and that of the node that has this name."""
        query = "SELECT digest, issuer, accounts FROM tokens WHERE id = ? AND expires > ?"
        token = self._db.execute(query, (request.token, time.time())).fetchone()
        if token is None or not hmac.compare_digest(token[0], hashlib.sha256(request.secret).digest()):
            raise AccessError("The token has expired or been revoked. Make another with `shoal token create`.")
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", request.name, re.ASCII):
            raise ConfigError(
                f"A node's name has up to 64 letters, digits, dots and dashes, unlike {shown(request.name)}."
            )
        if (owner := self.issuer_of(request.name)) is not None and not may_replace(token[1], owner):
            raise AccessError(f"The cluster already has a node called {request.name}. Choose another with --name.")
        credentials, serial = issue(self.authority, "node", request.name, _accounts(token[2]))
        with self._db as db:
            self._revoke(request.name)
            db.execute(
                "INSERT INTO nodes (name, serial, issuer) VALUES (?, ?, ?) "
                "ON CONFLICT (name) DO UPDATE SET serial = excluded.serial, issuer = excluded.issuer",
                (request.name, serial, token[1]),
            )
        return credentials

    def issuer_of(self, node: str) -> str | None:
        """Who issued the token that let a node in."""
        row = self._db.execute("SELECT issuer FROM nodes WHERE name = ? AND serial NOTNULL", (node,)).fetchone()
        return row[0] if row else None

    def is_member(self, node: str, serial: int) -> bool:
        return bool(self._db.execute("SELECT 1 FROM nodes WHERE name = ? AND serial = ?", (node, serial)).fetchone())

    def remove_node(self, node: str) -> None:
        with self._db:
            self._revoke(node)

    def _revoke(self, node: str) -> None:
        self._db.execute("INSERT INTO revoked SELECT serial FROM nodes WHERE name = ? AND serial NOTNULL", (node,))
        self._db.execute("UPDATE nodes SET serial = NULL WHERE name = ?", (node,))

    def revoked(self) -> list[int]:
        return [serial for (serial,) in self._db.execute("SELECT serial FROM revoked")]
