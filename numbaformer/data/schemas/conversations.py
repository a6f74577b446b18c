from numbaformer.tasks.schemas.conversations import *  # noqa: F403
