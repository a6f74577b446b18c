from numbaformer.inference.truncation import *  # noqa: F403
