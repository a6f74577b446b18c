from numbaformer.data.schemas.labelled import *  # noqa: F403
