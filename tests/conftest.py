import pytest


@pytest.fixture(autouse=True, scope="session")
def no_standing_cluster(tmp_path_factory):
    """Keep the tests away from any cluster that this machine belongs to."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("SHOAL_ADDRESS", raising=False)
        yield
