from numbaformer.data.schemas.pairs import *  # noqa: F403
