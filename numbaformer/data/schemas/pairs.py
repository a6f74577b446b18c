from numbaformer.tasks.schemas.pairs import *  # noqa: F403
