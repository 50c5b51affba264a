"""What an export cost: its files answer the run's evaluation rows, and are compared with the step that they hold."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from sft import files
from sft.engine.flags import OFFLINE_FLAGS
from sft.engine.hosting import serve_model
from sft.engine.launch.choice import choose_launcher
from sft.engine.launch.docker.host import chown_to_user
from sft.engine.llama_cpp import SLOTS, LlamaCppEngine, constraint_of, llama_server
from sft.engine.llama_cpp_tools import LlamaCpp
from sft.engine.transformers import TransformersEngine, check_no_structured_outputs
from sft.engine.types import Engine
from sft.errors import EngineError, InputError
from sft.evaluation import load_tested_scorer
from sft.evaluation.eval_set import EvalSuite, render_eval_suite
from sft.evaluation.evaluate import evaluate
from sft.export.output import require_absent
from sft.export.source import Source
from sft.model.info import ModelInfo, load_model_info
from sft.model.load import load_model, training_device, training_dtype
from sft.run.comparison import MetricByRow, compare
from sft.run.evaluation import Evaluation
from sft.run.selection import BestCheckpointPolicy
from sft.sampling.sampler import DirectSampler
from sft.settings import EngineSettings, EvaluationSettings, resolve
from sft.settings.export import ENGINE_FLAGS, ExportSettings
from sft.settings.inference import HostingSettings
from sft.settings.sets import settings_by_set

logger = logging.getLogger(__name__)

_CHECKED_CHATS = 32


class _ExportHosting(HostingSettings):
    @classmethod
    def _reserved_vllm_flags(cls) -> dict[str, str]:
        """As in training, no flag may make vLLM answer from another model than the one that is scored."""
        fixed = EngineSettings._reserved_vllm_flags().keys() - {"gpu_memory_utilization"}
        return dict.fromkeys(fixed, "the export is scored as it is, so remove it") | super()._reserved_vllm_flags()


class ExportEvaluator:
    def __init__(self, settings: ExportSettings, source: Source, tools: LlamaCpp | None, output: Path) -> None:
        """All that can be refused without the model is refused here."""
        self._export, self._source, self._tools, self._output = settings, source, tools, output
        self.file = require_absent(f"{output}.eval.json")
        self._settings = source.run_settings(EvaluationSettings, eval_loss=False)
        self._splits = replace(source.splits, evaluation=[row for row in source.splits.evaluation if not row.is_text])
        if not self._splits.evaluation:
            raise InputError("The run is scored by its loss alone, which no engine gives. Remove --evaluate.")
        if len(self._splits.evaluation) < len(source.splits.evaluation):
            logger.info("The sets of plain text are left out, since no engine gives their loss.")
        self._scorer = load_tested_scorer(self._settings, self._splits.evaluation)
        engine_flags = settings.model_dump(include={*ENGINE_FLAGS, "stall_timeout"})
        model_flags = {"model": output, "trust_remote_code": source.trust_remote_code}
        self._hosting = resolve(_ExportHosting, model_flags | engine_flags)
        self._launcher = None if tools else choose_launcher(self._hosting)
        for own in settings_by_set(self._settings).values():
            if tools:
                constraint_of(own.constraint)
            elif not self._launcher:
                check_no_structured_outputs(own.constraint)

    def render(self, merged: ModelInfo) -> EvalSuite:
        """With the merged model, whose tokenizer and template are the run's."""
        eval_suite = render_eval_suite(self._settings, merged, self._splits, self._scorer)
        if self._tools and any(tokens.multi_modal for tokens in eval_suite.tokens):
            raise InputError("The evaluation rows have images, which the GGUF cannot take. Use --format merged.")
        return eval_suite

    def evaluate(self, eval_suite: EvalSuite) -> Evaluation:
        step, weights = self._source.step, self._export.quantization or self._export.format
        try:
            with self._open_engine(eval_suite) as engine:
                evaluation = evaluate(eval_suite, DirectSampler(engine, weights=weights), step, self._save).result()
                if evaluation.status == "failed":
                    raise EngineError(evaluation.error)  # So the engine's log is kept.
        except (EngineError, InputError) as error:
            return Evaluation(step=step, status="failed", error=str(error).rstrip("."))
        return evaluation

    def compare(self, export: Evaluation) -> list[str]:
        """Lines that set the export's score beside the run's score of the same step."""
        before = self._source.evaluation
        if before and before.rows:  # The scorer may have been edited or upgraded since the run.
            before = before.without_text().scored_by(self._scorer, same_judge=not self._export.score)
        lines = [_describe("The export", export)]
        if not before or before.status != "scored":
            return [*lines, f"The run has no score of step {export.step} to compare it with."]
        policy, shared = self._source.record.policy, [name for name in export.metrics if name in before.metrics]
        if policy.metric not in shared:  # Such as the loss, which needs the trainer's model.
            metric = "final" if "final" in shared else shared[0]
            name = export.locate(metric)[0] or export.pooled_sets(metric)[0]
            policy = BestCheckpointPolicy(metric, export.by_set[name].lower_is_better)
        new, old = MetricByRow.of(export, policy.metric, "The export"), MetricByRow.of(before, policy.metric)
        comparison = compare(new, old, policy)
        changed = sum(ours != theirs for ours, theirs in zip(export.predictions, before.predictions, strict=False))
        verdict = f"{comparison.claim} {comparison.evidence} {changed:,} answers changed."
        return [*lines, _describe(f"Step {before.step} in the run", before), verdict]

    @contextmanager
    def _open_engine(self, eval_suite: EvalSuite) -> Iterator[Engine]:
        gc.collect()  # A merge or a calibration may have left memory on the GPU, and a server wants all of it.
        torch.cuda.empty_cache()
        longest = eval_suite.workload.longest
        if self._tools:
            logger.info("Starting llama-server.")
            # It keeps a slot's last tokens free. With --special it looks for stop strings in the text that we see.
            flags = ["--parallel", str(SLOTS), "--ctx-size", str(SLOTS * (longest + 8)), "--special"]
            flags += ["--cache-ram", "0", "--slots"]
            with llama_server(self._tools, self._output, self._hosting.stall_timeout, flags) as server:
                _warn_if_chats_differ(server, eval_suite)
                yield server
            return
        info = load_model_info(self._hosting)
        if self._launcher:
            flags = [*OFFLINE_FLAGS, "--max-model-len", str(longest)]
            with serve_model(self._hosting, info, eval_suite.renderer, self._launcher, flags) as pool:
                yield pool
        else:
            model = load_model(info, training_dtype(), self._source.trust_remote_code)
            yield TransformersEngine(model.to(training_device()).eval(), info.tokenizer)

    def _save(self, evaluation: Evaluation) -> None:
        if evaluation.status != "failed":
            with chown_to_user(self.file):
                files.write_json(self.file, evaluation.model_dump())


def _describe(name: str, evaluation: Evaluation) -> str:
    engine = evaluation.decoding.get("engine", "") + (" in FP8" if evaluation.fp8 else "")
    return f"{name}, by {engine}: {evaluation.describe()}; {evaluation.cut_off_share:.0%} cut off"


def _warn_if_chats_differ(server: LlamaCppEngine, eval_suite: EvalSuite) -> None:
    """The score is on our tokens. Those who chat get llama.cpp's own template engine and tokenizer."""
    for row, tokens in zip(eval_suite.rows[:_CHECKED_CHATS], eval_suite.tokens, strict=False):
        options = {"tools": row.tools, "chat_template_kwargs": row.template_args}
        try:
            turns = eval_suite.renderer.template.format_messages(row.prompt)
            theirs = server.prompt_for(turns, {name: value for name, value in options.items() if value})
            if theirs == tokens.prompt:
                continue
            difference = f"it makes other tokens, {len(theirs)} for {len(tokens.prompt)}"
        except EngineError as error:
            difference = str(error)
        logger.warning(
            "As a chat, llama.cpp does not prompt %s as training did: %s. The score is on training's tokens, "
            "so chat answers may be worse.",
            *(row.location, difference),
        )
        return
