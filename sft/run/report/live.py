"""The report of a run that is under way."""

import logging

from sft.errors import one_line
from sft.run.folder import RunFolder
from sft.run.report.account import Account
from sft.run.report.page import REPORT, write_page
from sft.run.report.sheet import Rows
from sft.run.selection import Selection

logger = logging.getLogger(__name__)


class LiveReport:
    def __init__(self, run: RunFolder, selection: Selection) -> None:
        self._path, self._rows = run.path / REPORT, Rows()
        self._account = Account(run, selection, self._rows)

    def refresh(self) -> None:
        try:
            write_page(self._path, [self._account], self._rows)
        except Exception as error:  # No run should end for want of a report.
            logger.warning("%s was not refreshed (%s). `sft report` writes it again.", self._path, one_line(error))
