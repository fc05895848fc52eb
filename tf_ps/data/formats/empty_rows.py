"""Decides whether a row without any value is an example."""

import logging

from tf_ps.data.progress import BadLines

_logger = logging.getLogger("tf_ps")


class EmptyRows:
    """Among labelled rows such a row is spacing, since an example would have its label.

    Elsewhere it is the only way to write an example whose features are all missing, and to drop
    it would pair each later prediction with the wrong row. As it may still be spacing, a reading
    for prediction says once what it did.
    """

    def __init__(self, bad: BadLines, unlabelled: bool, has_labels: bool) -> None:
        """`unlabelled`: the reading needs no labels. `has_labels`: the file has them anyway."""
        self._bad, self._unlabelled, self._has_labels = bad, unlabelled, has_labels
        self._reported: set[bool] = set()

    def is_example(self, line: int, has_all_fields: bool = True) -> bool:
        if not self._unlabelled or line in self._bad.blanked:
            return False
        kept = has_all_fields and not self._has_labels
        if kept not in self._reported:
            self._reported.add(kept)
            _logger.warning(
                "%s, %s %d has no values. Such rows %s.",
                *(self._bad.file, self._bad.unit, line),
                "are read as examples whose features are all missing"
                if kept
                else f"are skipped, as they lack the {'label' if has_all_fields else 'fields'} "
                "that the others have",
            )
        return kept
