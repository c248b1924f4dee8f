"""What a new user is told on the way to a second machine."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from shoal.cli.cluster import say_join_line


@pytest.mark.parametrize("host", [os.uname().nodename, "10.0.0.5"])
def test_a_join_line_with_this_hosts_name_also_gives_its_addresses(host, monkeypatch, capsys):
    found = [SimpleNamespace(family=socket.AF_INET, address=address) for address in ("127.0.0.1", "10.0.0.5")]
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": found})
    say_join_line(f"{host}:7460", "TOKEN")
    printed = capsys.readouterr().out
    assert f"  shoal join {host}:7460 --token TOKEN\n" in printed
    assert ("write 10.0.0.5 instead" in printed) == (host != "10.0.0.5")
