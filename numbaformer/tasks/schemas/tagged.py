from numbaformer.data.schemas.tagged import *  # noqa: F403
