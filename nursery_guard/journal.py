"""Read the requests and replies that a meter has recorded."""

from nursery_guard._metering.journal.entries import Entry, read_journal
from nursery_guard._metering.journal.journal_file import JournalError
from nursery_guard._util.exports import publish

__all__ = ["Entry", "JournalError", "read_journal"]

publish(__name__)
