"""The base model that a run's adapter checkpoints name. Under PEFT, they must answer as they were scored."""

import copy
import json
import logging

from transformers import PreTrainedModel

from sft import files
from sft.engine.hosting import model_files
from sft.model.dequantize import quantization_of
from sft.model.lora import has_adapter
from sft.model.revision import Repo
from sft.model.save import link_weights, save_config_and_tokenizer, save_weights
from sft.model.weights import weight_stream
from sft.run.checkpoints import has_weights
from sft.run.inherit import locate_model
from sft.training.prepare import TrainJob

logger = logging.getLogger(__name__)


def keep_base_model(job: TrainJob, model: PreTrainedModel) -> Repo:
    """`model` has no adapter or new tokens yet. It is saved in the run if no lasting folder or Hub id holds it."""
    run, info, settings = job.inputs.run, job.info, job.inputs.settings
    if run.base.exists() and not run.checkpoints():  # A run that starts again may have another --model.
        files.remove_folder(run.base)
    # Another run may delete its checkpoints and replace its best/.
    is_in_a_run = locate_model(settings.model).run is not None
    if not (has_adapter(job.meta_model) and (info.adapter or is_in_a_run or settings.yarn_factor)):
        return Repo(info.base, info.base_commit)
    if not has_weights(run.base):
        logger.info("Saving the model that the adapter is trained on in %s.", run.base)
        with files.staged(run.base) as folder:
            renderer = copy.copy(job.eval_suite.renderer)
            if info.added_tokens:  # The weights have no rows for them.
                renderer.tokenizer = info.added_tokens.base_tokenizer
            save_config_and_tokenizer(model, renderer, folder)
            if info.adapter:
                save_weights(weight_stream(model), folder)
            else:
                source, weights = model_files(info)
                link_weights([*weights, *source.glob("*.index.json")], folder)
                if quantization := quantization_of(info.config):  # These files are as they were published.
                    config = json.loads((folder / "config.json").read_bytes())
                    files.write_json(folder / "config.json", config | {"quantization_config": quantization})
    return Repo(str(run.base))
