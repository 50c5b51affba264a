"""The warning that rows are scored which the model, or the choice of the best step, has already met."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sft.data.rows import Row
from sft.data.store import turn_keys

logger = logging.getLogger(__name__)


def scored_keys(rows: Sequence[Row]) -> NDArray[np.int64]:
    return np.array([turn_keys(row)[-1] for row in rows], np.int64).reshape(-1, 2)


def warn_of_overlap(rows: Sequence[Row], side: str, met: NDArray[np.int64], use: str) -> None:
    """`met` are the other rows' `turn_keys`.

    Under another system prompt the answer must be the same too, since that prompt may hold the whole question.
    """
    keys = scored_keys(rows)
    same, alike = (np.isin(keys[:, kind], met[:, kind]) for kind in (0, 1))
    if len(seen := np.flatnonzero(same | alike)):
        apart = f" ({count} of them under another system prompt)" if (count := len(seen) - same.sum()) else ""
        message = "%d of %d %s prompts are also %s%s, which flatters the score. The first: %s."
        logger.warning(message, len(seen), len(rows), side, use, apart, rows[int(seen[0])].where)
