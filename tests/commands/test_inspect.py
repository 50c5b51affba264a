import shutil

from sft import cli
from tests.support import tiny


def test_it_shows_the_loss_and_the_plan_with_no_weights_and_writes_nothing(model_dir, tmp_path, capsys, mock_vllm):
    model = shutil.copytree(model_dir, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ["--model", model, "--dataset", tiny.write_dataset(tmp_path / "d.json"), "--output_dir", tmp_path / "run"]
    assert cli.run(["inspect", *map(str, flags), "--qlora", "--engine", "process", "--swap", "cold"]) == 0
    shown = capsys.readouterr().out
    assert "Training: 24 rows" in shown
    assert "with loss: 'blue<|end|>'" in shown
    assert "Swap: cold" in shown
    assert not (tmp_path / "run").exists()
    assert not mock_vllm.journal()
