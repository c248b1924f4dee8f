"""The small examples give right answers, and no example is left out of the tests."""

import re

import pytest

import shoal


@pytest.fixture(scope="module")
def cluster():
    shoal.shutdown()
    with shoal.init(num_cpus=1):
        yield


def test_the_parameter_server_learns(cluster, capsys):
    from examples import parameter_server

    parameter_server.main()
    assert float(re.search(r"600 updates: (.*)%", capsys.readouterr().out)[1]) > 97


def test_the_group_by_gives_what_pandas_gives_on_the_whole(cluster, capsys):
    import pandas as pd

    from examples import group_by

    whole = group_by.summarize(pd.concat(map(group_by.load, range(3))))
    pd.testing.assert_frame_equal(group_by.group_by([shoal.put(group_by.load(n)) for n in range(3)]), whole)
    group_by.main(3)
    assert capsys.readouterr().out == f"{whole.nlargest(5, 'sum')}\n"


def test_every_example_is_named_by_a_test(pytestconfig):
    root = pytestconfig.rootpath
    tests = "".join(path.read_text() for path in root.glob("tests/**/test_*.py"))
    for example in root.glob("examples/*.py"):
        assert re.search(rf"examples(\.|/|\" / \"| import .*){example.stem}\b", tests), example.name
