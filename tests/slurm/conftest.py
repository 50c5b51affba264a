import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, whose name means something to a shell and to sbatch."""
    (path := tmp_path / "my $HOME's 100%j (é)").mkdir()
    monkeypatch.chdir(path)
    monkeypatch.delenv("SFT_API_KEY", raising=False)
    return path
