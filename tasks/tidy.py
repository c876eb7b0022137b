import logging

from tunegate.config.schema import Pipeline
from tunegate.errors import brief
from tunegate.pipeline.cleanup import clean_up
from tunegate.registry.mirror import Mirror
from tunegate.store.traffic import expire_requests
from tunegate.tasks.step import step

logger = logging.getLogger(__name__)


@step
def tidy(pipeline: Pipeline) -> None:
    """Remove the files of versions beyond `gc.keep` and `gc.rollbacks`, unused caches and expired requests."""
    try:
        clean_up(Mirror(pipeline), keep=pipeline.gc.keep, rollbacks=pipeline.gc.rollbacks)
        expire_requests(pipeline)
    except Exception as error:  # the run has been decided, and this must not turn it into a failure
        logger.warning("The clean-up failed, and the next run tries again: %s", brief(error))
