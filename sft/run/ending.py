"""The last lines of a run on the terminal: a verdict, and the command to give next."""

import logging
import shlex
from pathlib import Path

from sft.run.summary import RunSummary

logger = logging.getLogger(__name__)

_VERDICTS = {
    "better": "Training helped",
    "worse": "Training made the model worse",
    "unclear": "Training made no clear difference",
}


def log_ending(summary: RunSummary) -> None:
    """It follows the summary on stdout, which has the evidence, and which calls the main score `final`."""
    logger.info("%s", _verdict(summary))
    folder = shell_path(summary.folder)
    if summary.unscored:
        logger.info("Next, evaluate the steps that have no score: sft eval %s", folder)
    elif summary.untested:
        logger.info("Next, give the same `sft train` command again, to score the test set.")
    elif summary.against_baseline in ("worse", "unclear"):
        logger.info("Next, read the report, or try the model: sft chat %s", folder)
    elif summary.best_model:
        logger.info("Next, try the model: sft chat %s", folder)


def shell_path(path: Path) -> str:
    """As a word of a command that is typed in the working folder."""
    if path.is_relative_to(Path.cwd()) and not str(relative := path.relative_to(Path.cwd())).startswith("-"):
        path = relative
    return shlex.quote(str(path))


def _verdict(summary: RunSummary) -> str:
    step, key = summary.best_step, summary.metric
    if step is None:
        return "No trained step has a score, so there is no best model."
    name = summary.metric_name if summary.metric_name == key else f"{summary.metric_name} (`{key}` in the table)"
    best = f"{summary.metrics[step][key]:.4f} at step {step}"
    if 0 not in summary.metrics:
        return f"The best {name} is {best}."
    change = f"{name} went from {summary.metrics[0][key]:.4f} to {best}"
    verdict = _VERDICTS.get(summary.against_baseline, "Training has ended")
    worse = f" The model got worse on {', '.join(summary.worse_sets)}." if summary.worse_sets else ""
    return f"{verdict}: {change}.{worse}"
