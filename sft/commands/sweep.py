"""`sft sweep`."""

import gc
import logging
from contextlib import ExitStack

from sft.distributed.context import Distributed, under_torchrun
from sft.engine.launch.preload import preload_vllm
from sft.errors import InputError
from sft.export.hub.push import prepare_push, push
from sft.log import log_to_stderr, warn_once
from sft.run.ending import shell_path
from sft.settings.sweep import SweepSettings
from sft.sweep.folder import SweepFolder
from sft.sweep.grid import expand_grid
from sft.sweep.inputs import load_trial_inputs

logger = logging.getLogger(__name__)


def run(settings: SweepSettings) -> int:
    """The cheap checks come first, before torch is imported."""
    if under_torchrun():
        raise InputError("A sweep starts each trial's ranks itself. Run it without torchrun, and give --gpus.")
    gc.collect()  # An earlier run of this process may have left its model on the GPU.
    with log_to_stderr(), warn_once(), ExitStack() as stack:
        folder = SweepFolder(settings.run_path)
        folder.check_usable()
        trials = folder.place(expand_grid(settings))
        use_preloaded = stack.enter_context(preload_vllm(trials[0].settings))
        inputs = load_trial_inputs(trials, Distributed())
        prepare_push(settings)

        from sft.sweep.sweep import run_sweep

        summary = run_sweep(folder, trials, inputs, use_preloaded)
    print(summary.text(), flush=True)
    if summary.winner and summary.winner_summary:
        with log_to_stderr():
            push(summary.winner.settings, summary.winner_summary)
            logger.info("Next, try the best model: sft chat %s", shell_path(summary.winner.run.path))
    return summary.exit_status
