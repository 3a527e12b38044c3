import pytest


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    """Each test starts as a user who has accepted nothing, and imported nothing."""
    monkeypatch.setenv("CASM_CONFIG_DIR", str(tmp_path / "settings"))
    monkeypatch.setenv("CASM_CACHE_DIR", str(tmp_path / "cache"))
