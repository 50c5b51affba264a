"""`sft export`, from its flags to the finished files. What can be refused is refused before torch is imported."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sft.data.rows import Row
from sft.engine.llama_cpp_tools import CONVERT, QUANTIZE, SERVER, SPLIT, LlamaCpp, parts_of
from sft.errors import InputError
from sft.export import gguf
from sft.export.hub.push import prepare_push, push_adapter
from sft.export.output import format_size, move_into_place, staging_dir
from sft.export.source import Source
from sft.log import log_to_stderr
from sft.run.summary import print_metrics
from sft.settings.export import ExportSettings

logger = logging.getLogger(__name__)


def export_run(settings: ExportSettings, output: Path) -> int:
    """The export is announced before it is evaluated, which may take long or fail. Returns the exit status."""
    source, tools = Source.of(settings), None
    if settings.format == "gguf":
        tools = LlamaCpp(settings.llama_cpp, [CONVERT, QUANTIZE, SERVER] if settings.evaluate else [CONVERT, QUANTIZE])
        quantization = gguf.check_quant_type(tools, settings.quantization or gguf.DEFAULT_QUANT_TYPE)
        settings = settings.model_copy(update={"quantization": quantization})

    from sft.export import awq
    from sft.export.adapter import write_adapter
    from sft.export.evaluate import ExportEvaluator
    from sft.export.merged import convert, write_merged

    with log_to_stderr():
        calibration_rows: Sequence[Row] = ()
        if settings.format == "awq":
            awq.require_llmcompressor()
            calibration_rows = source.splits.training  # Changed rows are refused now, and not after the merge.
        evaluator = ExportEvaluator(settings, source, tools, output) if settings.evaluate else None
        prepare_push(settings)
        with staging_dir(output) as scratch:
            is_adapter = settings.format == "adapter"
            finished = scratch / "model"
            model = write_adapter(source, finished) if is_adapter else write_merged(source, scratch / "merged")
            eval_suite = evaluator.render(model) if evaluator else None
            if not is_adapter:
                finished = convert(settings, source, model, tools, calibration_rows, scratch)
            move_into_place(finished, output)
    print(f"Exported step {source.step} of {source.run.path} to {output} ({format_size(output)}).", flush=True)
    if settings.push_to_hub:
        with log_to_stderr():
            push_adapter(settings.push_to_hub, source, output)
    if not (evaluator and eval_suite):
        return 0
    with log_to_stderr():
        evaluation = evaluator.evaluate(eval_suite)
        comparison = evaluator.compare(evaluation) if evaluation.status == "scored" else None
    if comparison is None:
        return print_metrics(evaluation)
    print(*comparison, f"Answers: {evaluator.file}", sep="\n")
    return 0


def export_gguf(settings: ExportSettings, output: Path) -> None:
    """Join a GGUF's parts, or quantize it."""
    if settings.format != "gguf":
        raise InputError("A GGUF can become only another GGUF. Export the run that it came from.")
    if settings.evaluate:
        raise InputError("--evaluate needs a run's rows and scores. Export the run, or leave it out.")
    parts = parts_of(settings.run)
    if len(parts) == 1 and not settings.quantization:
        raise InputError(f"{settings.run} is already one file. Add --quantization, or use it as it is.")
    tools = LlamaCpp(settings.llama_cpp, [QUANTIZE if settings.quantization else SPLIT])
    quantization = gguf.check_quant_type(tools, settings.quantization) if settings.quantization else None
    with staging_dir(output) as scratch:
        finished = scratch / "model.gguf"
        if quantization:  # It reads all the parts, and writes one file.
            gguf.quantize(tools, parts[0], finished, quantization, [])
        else:
            logger.info("Joining %d parts.", len(parts))
            gguf.merge_splits(tools, parts[0], finished)
        move_into_place(finished, output)
