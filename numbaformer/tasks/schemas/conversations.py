from numbaformer.data.schemas.conversations import *  # noqa: F403
