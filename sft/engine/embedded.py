"""The engine for machines without a GPU: `transformers`, on the trainer's own model."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import GenerationConfig

from sft.engine.handover import checksum_of
from sft.engine.interface import Answer, Bucket, Questions

_MOST_ROWS = 64
_MOST_TOKENS = 32_768


class TransformersEngine:
    def __init__(self, model: Any) -> None:
        self._model = model

    def load(self, weights: Iterable[Bucket]) -> str:
        return checksum_of(weights)

    def generate(self, questions: Questions) -> list[Answer]:
        longest = max(len(p) + limit for p, limit in zip(questions.prompts, questions.limits, strict=True))
        answers: dict[int, Answer] = {}
        with questions.progress_bar() as progress:
            for limit, indices in questions.batches(max(1, min(_MOST_ROWS, _MOST_TOKENS // longest))):
                rows = self._continue([questions.prompts[i] for i in indices], limit, list(questions.stop_ids))
                for index, row in zip(indices, rows, strict=True):
                    end = next((n for n, token in enumerate(row, 1) if token in questions.stop_ids), None)
                    answers[index] = Answer(row[:end], "stop" if end else "length")
                progress.update(len(indices))
        return [answers[index] for index in range(len(answers))]

    def _continue(self, prompts: list[list[int]], limit: int, stop_ids: list[int]) -> list[list[int]]:
        width, device = max(map(len, prompts)), self._model.device
        tokens = torch.tensor([[stop_ids[0]] * (width - len(p)) + p for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        greedy = GenerationConfig(
            do_sample=False,
            max_new_tokens=limit,
            eos_token_id=stop_ids,
            pad_token_id=stop_ids[0],
            use_cache=True,
        )
        # Passing a config is not enough: the model's own, such as a repetition penalty, would fill its gaps.
        own, self._model.generation_config = self._model.generation_config, greedy
        try:
            return self._model.generate(input_ids=tokens, attention_mask=mask)[:, width:].tolist()
        finally:
            self._model.generation_config = own
