from numbaformer.data.schemas.plain import *  # noqa: F403
