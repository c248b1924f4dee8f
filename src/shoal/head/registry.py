"""What a standing head keeps about itself: its authority, its settings, tokens, and the machines that they let in."""

import hashlib
import hmac
import json
import re
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from shoal.head.authority import issue, new_authority
from shoal.head.journal import Journal, Statement
from shoal.model.errors import AccessError, ConfigError
from shoal.model.messages.cluster import Credentials
from shoal.model.messages.services import Enrol, LoggedIn, LogIn, TokenInfo
from shoal.model.text import shown
from shoal.model.tokens import Token, fingerprint

Kind = Literal["join", "personal"]

_SCHEMA = """
CREATE TABLE IF NOT EXISTS authority (certificate BLOB NOT NULL, key BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS tokens (
    id TEXT PRIMARY KEY, digest BLOB NOT NULL, issuer TEXT NOT NULL, accounts TEXT NOT NULL, expires REAL NOT NULL,
    kind TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS enrolled (
    name TEXT PRIMARY KEY, serial INTEGER NOT NULL, issuer TEXT NOT NULL,
    login TEXT  -- the personal token that it ends with
);
CREATE TABLE IF NOT EXISTS revoked (serial INTEGER PRIMARY KEY)
"""
_TOKENS = """
SELECT id, issuer, accounts, expires, kind, (SELECT count(*) FROM enrolled WHERE login = tokens.id)
FROM tokens WHERE expires > ?
"""
_MISUSED = {
    "personal": "That is a personal token, for `shoal login`. `shoal token create` makes one that adds a machine.",
    "join": "That token adds a machine, with `shoal join`. `shoal token create --personal` makes one to log in with.",
}


class Registry:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        journal.define(_SCHEMA)
        if not journal.query("SELECT 1 FROM authority"):
            made = new_authority()
            journal.execute_now([("INSERT INTO authority VALUES (?, ?)", (made.certificate, made.key))])
        ((certificate, key),) = journal.query("SELECT certificate, key FROM authority")
        self.authority = Credentials(certificate, certificate, key)

    # Settings

    def setting(self, name: str) -> str:
        rows = self._journal.query("SELECT value FROM settings WHERE name = ?", name)
        return rows[0][0] if rows else ""

    def remember(self, settings: Mapping[str, str]) -> None:
        if changed := [item for item in settings.items() if item[1] != self.setting(item[0])]:
            self._journal.execute_now(("INSERT OR REPLACE INTO settings VALUES (?, ?)", item) for item in changed)

    # Tokens

    def create_token(
        self, issuer: str, accounts: tuple[str, ...] | None, lifetime: float, kind: Kind = "join"
    ) -> Token:
        now = time.time()
        token = Token(secrets.token_hex(4), fingerprint(self.authority.certificate), secrets.token_bytes(20))
        row = token.id, hashlib.sha256(token.secret).digest(), issuer, json.dumps(accounts), now + lifetime, kind
        self._journal.execute_now(
            [("DELETE FROM tokens WHERE expires < ?", (now,)), ("INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?)", row)]
        )
        return token

    def tokens(self) -> list[TokenInfo]:
        return [_token_info(*row) for row in self._journal.query(_TOKENS, time.time())]

    def revoke_token(self, id: str) -> None:
        self._journal.execute_now([("DELETE FROM tokens WHERE id = ?", (id,))])

    def _redeem(self, id: str, secret: bytes, kind: Kind) -> TokenInfo:
        digest = self._journal.query("SELECT digest FROM tokens WHERE id = ?", id)
        rows = self._journal.query(f"{_TOKENS} AND id = ?", time.time(), id)
        if not rows or not hmac.compare_digest(digest[0][0], hashlib.sha256(secret).digest()):
            command = "shoal token create" + " --personal" * (kind == "personal")
            raise AccessError(f"The token has expired or been revoked. Make another with `{command}`.")
        if (token := _token_info(*rows[0])).kind != kind:
            raise AccessError(_MISUSED[token.kind])
        return token

    # Machines

    def enrol(self, request: Enrol, may_replace: Callable[[str, str], bool]) -> Credentials:
        """`may_replace` is given the token's issuer and that of the node that has this name."""
        token = self._redeem(request.token, request.secret, "join")
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", request.name, re.ASCII):
            raise ConfigError(
                f"A node's name has up to 64 letters, digits, dots and dashes, unlike {shown(request.name)}."
            )
        if (owner := self.issuer_of(request.name)) is not None and not may_replace(token.issuer, owner):
            raise AccessError(f"The cluster already has a node called {request.name}. Choose another with --name.")
        return self._let_in(request.name, token)

    def log_in(self, request: LogIn) -> LoggedIn:
        token = self._redeem(request.token, request.secret, "personal")
        assert token.accounts
        name = f"login:{token.id}:{secrets.token_hex(4)}"  # no node's name has a colon
        return LoggedIn(token.accounts[0], name, token.expires, self._let_in(name, token))

    def _let_in(self, name: str, token: TokenInfo) -> Credentials:
        credentials, serial = issue(self.authority, "node", name, token.accounts)
        row = name, serial, token.issuer, token.id if token.kind == "personal" else None
        self._journal.execute_now([*_expulsion(name), ("INSERT INTO enrolled VALUES (?, ?, ?, ?)", row)])
        return credentials

    def issuer_of(self, node: str) -> str | None:
        """Who issued the token that let a node in."""
        rows = self._journal.query("SELECT issuer FROM enrolled WHERE name = ?", node)
        return rows[0][0] if rows else None

    def is_member(self, node: str, serial: int) -> bool:
        query = (
            "SELECT 1 FROM enrolled LEFT JOIN tokens ON id = login "
            "WHERE name = ? AND serial = ? AND (login ISNULL OR expires > ?)"
        )
        return bool(self._journal.query(query, node, serial, time.time()))

    def logins(self) -> list[tuple[str, int, float]]:
        """Each with its certificate's serial number and when it ends, which is 0 if its token is gone."""
        query = (
            "SELECT name, serial, coalesce(expires, 0) FROM enrolled LEFT JOIN tokens ON id = login WHERE login NOTNULL"
        )
        return self._journal.query(query)

    def expel(self, names: Iterable[str]) -> None:
        self._journal.execute_now(statement for name in names for statement in _expulsion(name))

    def revoked(self) -> list[int]:
        return [serial for (serial,) in self._journal.query("SELECT serial FROM revoked")]


def is_login(name: str) -> bool:
    return name.startswith("login:")


def _token_info(id: str, issuer: str, accounts: str, expires: float, kind: Kind, logins: int) -> TokenInfo:
    listed = json.loads(accounts)
    return TokenInfo(id, issuer, None if listed is None else tuple(listed), expires, kind, logins)


def _expulsion(node: str) -> list[Statement]:
    return [
        ("INSERT INTO revoked SELECT serial FROM enrolled WHERE name = ?", (node,)),
        ("DELETE FROM enrolled WHERE name = ?", (node,)),
    ]
