"""Answers from an OpenAI-compatible server: many streamed requests at once, each answer checked."""

import queue
import threading
from typing import Any

import openai

from sft.engine.flags import MODEL_NAME
from sft.engine.interface import Answer, Questions
from sft.errors import EngineError, one_line

_PROMPTS_A_REQUEST = 64
_REQUESTS_AT_ONCE = 64

_Event = tuple[int, dict[str, Any]] | Exception | None
"""A prompt's index with a piece of its answer; a failure; or a thread that has no more to send."""


def complete(client: openai.OpenAI, questions: Questions, stall_timeout: float) -> list[Answer]:
    batches: queue.SimpleQueue[tuple[int, list[int]]] = queue.SimpleQueue()
    for batch in questions.batches(_PROMPTS_A_REQUEST):
        batches.put(batch)
    events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
    senders = min(batches.qsize(), _REQUESTS_AT_ONCE)
    for _ in range(senders):
        # After a failure they end with the engine's connections, and nothing waits for them.
        threading.Thread(target=_send, args=(client, questions, batches, events), daemon=True).start()

    tokens: list[list[int]] = [[] for _ in questions.prompts]
    reasons: dict[int, str] = {}
    with questions.progress_bar() as progress:
        while senders:
            try:
                # One clock for all requests: one may queue for long while the engine works on the others.
                event = events.get(timeout=stall_timeout)
            except queue.Empty:
                raise EngineError(f"vLLM produced nothing for {stall_timeout:g} s (--stall_timeout)") from None
            if isinstance(event, Exception):
                raise EngineError(f"vLLM failed while answering ({one_line(event)})") from event
            if event is None:
                senders -= 1
                continue
            index, piece = event
            if index in reasons or piece.get("prompt_token_ids") not in (None, questions.prompts[index]):
                raise EngineError(f"vLLM's answer to prompt {index + 1} belongs to another prompt")
            tokens[index] += piece.get("token_ids") or []
            if piece.get("finish_reason"):
                reasons[index] = piece["finish_reason"]
                progress.update()
    return [_checked(questions, index, answer, reasons.get(index)) for index, answer in enumerate(tokens)]


def _send(
    client: openai.OpenAI,
    questions: Questions,
    batches: "queue.SimpleQueue[tuple[int, list[int]]]",
    events: "queue.SimpleQueue[_Event]",
) -> None:
    try:
        while True:
            limit, indices = batches.get_nowait()
            body = {
                "model": MODEL_NAME,
                "prompt": [questions.prompts[index] for index in indices],
                "max_tokens": limit,
                "temperature": 0,
                "stop_token_ids": list(questions.stop_ids),
                "return_token_ids": True,
                "stream": True,
            }
            # Untyped, because validating every token id would cost more time than generating it.
            chunks: Any = client.post(
                "/completions", body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object]
            )
            for chunk in chunks:
                for choice in chunk["choices"]:
                    events.put((indices[choice["index"]], choice))
    except queue.Empty:
        events.put(None)
    except Exception as error:
        events.put(error)


def _checked(questions: Questions, index: int, tokens: list[int], reason: str | None) -> Answer:
    """vLLM ends an aborted answer with status 200, so only a stop token or a full length counts as an end."""
    stopped = reason == "stop" and bool(tokens) and tokens[-1] in questions.stop_ids
    if reason is None or not (stopped or (reason == "length" and len(tokens) == questions.limits[index])):
        raise EngineError(
            f"vLLM left the answer to prompt {index + 1} unfinished: {len(tokens)} tokens, finish reason {reason}"
        )
    return Answer(tokens, reason)
