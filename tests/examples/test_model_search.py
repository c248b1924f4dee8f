"""The search finds what scikit-learn finds on one core."""

from importlib.util import module_from_spec, spec_from_file_location

import pytest

import shoal


@pytest.fixture(scope="module")
def model_search(pytestconfig):
    """As a script that workers cannot import. Otherwise each leaderboard would load scikit-learn."""
    spec = spec_from_file_location("script", pytestconfig.rootpath / "examples/model_search.py")
    spec.loader.exec_module(script := module_from_spec(spec))
    return script


@pytest.fixture
def models(model_search):
    return [model_search.MODELS[index] for index in (4, 10, -1)]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    shoal.init(num_cpus=2)
    yield
    shoal.shutdown()


def test_the_search_finds_what_a_serial_search_finds(model_search, models):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import cross_val_score

    images, labels = load_digits(return_X_y=True)
    serial = {repr(model): cross_val_score(model, images, labels, cv=3).mean() for model in models}
    fits, leaders = [], []

    ranking = model_search.search(models, 3, lambda: fits.append(1), lambda *leader: leaders.append(leader))

    assert [name for name, _ in ranking] == sorted(serial, key=serial.get, reverse=True)
    assert dict(ranking) == pytest.approx(serial)
    assert len(fits) == 3 * len(models)
    assert len(leaders) == len(models) and leaders[-1] == ranking[0]


def test_a_fit_that_fails_is_not_left_out_silently(model_search):
    from sklearn.svm import SVC

    with pytest.raises(ValueError, match="'C' parameter"):
        model_search.search([SVC(C=-1)], folds=2)


def test_the_example_shows_its_progress_and_the_leaderboard(model_search, models, monkeypatch, capsys):
    monkeypatch.setattr(model_search, "MODELS", models[:1])
    model_search.main()
    output = capsys.readouterr().out
    assert "100%" in output
    assert repr(models[0]) in output
