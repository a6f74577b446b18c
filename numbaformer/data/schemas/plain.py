from numbaformer.tasks.schemas.plain import *  # noqa: F403
