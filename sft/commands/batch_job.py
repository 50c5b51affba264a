"""A model, an engine and the rows' requests, put in order for `generate`."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice

from tqdm import tqdm

from sft.batch.answering import Answerer, Line
from sft.batch.requests import Asker
from sft.commands.hosting import hosted
from sft.commands.prompting import Prompter
from sft.data.records import Record
from sft.data.terminal import inert
from sft.engine.embedded import TransformersEngine, refuse_constraint
from sft.engine.interface import Decoding
from sft.engine.places import choose_place
from sft.settings.generate import AnswerSettings
from sft.training.description import context_of, describe
from sft.training.model import load_model, training_device, training_dtype

logger = logging.getLogger(__name__)

BATCHED_TOKENS = 16_384
_FLAGS = (
    *("--generation-config", "vllm"),  # Otherwise the model's sampling defaults apply even to greedy requests.
    *("--stream-interval", "64"),
    *("--max-num-batched-tokens", str(BATCHED_TOKENS)),
    "--disable-uvicorn-access-log",
)


class Job:
    def __init__(self, settings: AnswerSettings, first: Record) -> None:
        """Loads no weights."""
        self._settings, self._model = settings, describe(settings)
        self.revision = self._model.revision
        self._prompter = Prompter(self._model)
        self._asker = Asker(settings, self._prompter.renderer, first)
        if self._asker.columns:
            logger.info("Reading %s.", inert(self._asker.columns))

    @contextmanager
    def lines(self, records: Iterable[Record], done: int, total: int) -> Iterator[Iterator[Line]]:
        """The lines of all but the first `done` records."""
        settings, flags = self._settings, Decoding.of(self._settings, self._settings.seed)
        with ExitStack() as cleanup:
            if place := choose_place(settings.placement):
                renderer = self._prompter.renderer(settings.raw)
                engine = cleanup.enter_context(hosted(settings, self._model, renderer, place, _FLAGS))
                generate, watch, context = engine.generate, engine.raise_if_stalled, engine.context
            else:
                refuse_constraint(flags)
                model = load_model(self._model, training_dtype(), settings.trust_remote_code)
                model.to(training_device()).eval()
                generate, watch = TransformersEngine(model, self._model.tokenizer).generate, None
                context = context_of(self._model.config)
            bar = cleanup.enter_context(tqdm(desc="Answering", unit="row", initial=done, total=total, smoothing=0))
            batches = self._asker.batches(islice(enumerate(records, 1), done, None), context)
            yield Answerer(generate, watch, flags, bar).lines(batches)
