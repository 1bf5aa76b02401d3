"""accel's logger."""

import functools
import logging

logger = logging.getLogger("accel")


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning, unless this process has already logged the same text through here."""
    logger.warning(message)
