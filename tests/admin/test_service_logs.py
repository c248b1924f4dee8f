import os

from shoal.client import services
from shoal.model.homes import Home
from shoal.wire.service import MAX_LOG


def test_a_long_log_is_set_aside_and_the_service_writes_to_a_new_one(tmp_path):
    log, older = tmp_path / "head.log", tmp_path / "head.log.1"
    older.write_text("oldest")
    with open(log, "wb") as file:
        file.truncate(MAX_LOG + 1)
    head, _ = services.start_head(Home(tmp_path), None, None, os.getpid())
    head.stop()
    assert older.stat().st_size == MAX_LOG + 1
    assert log.read_text().endswith("The head is up.\n")
    assert log.stat().st_size < 1000
    assert log.stat().st_mode & 0o777 == 0o600
