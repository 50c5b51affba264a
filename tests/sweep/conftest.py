import json

import pytest

from sft import cli
from tests.support import tiny


class Sweeps:
    """Runs `sft sweep` on the tiny model, in one folder."""

    def __init__(self, model, folder, capsys):
        self.folder, self._capsys = folder / "sweep", capsys
        self.flags = {"model": model, "dataset": tiny.write_dataset(folder / "colours.json"), "res_key": "res"}
        self.flags |= {"max_steps": 4, "eval_steps": 2, "learning_rate": 3e-3, "max_new_tokens": 8}

    def __call__(self, vary, status=0, **flags):
        given = self.flags | {"output_dir": self.folder, "vary": json.dumps(vary)} | flags
        self._capsys.readouterr()
        ended = cli.run(["sweep", *(f"--{name}={value}" for name, value in given.items())])
        self.out, self.err = self._capsys.readouterr()
        assert ended == status, self.err
        return self.trials() if (self.folder / "sweep.json").exists() else None

    def trials(self):
        return json.loads((self.folder / "sweep.json").read_text())["trials"]

    def files(self, pattern):
        return sorted(str(path.relative_to(self.folder)) for path in self.folder.glob(pattern))


@pytest.fixture
def sweep(model_dir, tmp_path, capsys):
    return Sweeps(model_dir, tmp_path, capsys)
