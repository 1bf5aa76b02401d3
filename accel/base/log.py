"""accel's logger."""

import functools
import logging

logger = logging.getLogger("accel")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
