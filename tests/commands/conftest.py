import pytest

from sft import cli


@pytest.fixture
def sft(capsys, tmp_path, monkeypatch):
    """Runs a command that must end with `status`. Returns its stdout, or after a failure its stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        ended, output = cli.run(list(map(str, words))), capsys.readouterr()
        assert ended == status, output.err
        return output.err if status == 2 else output.out

    return run
