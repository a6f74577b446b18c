from numbaformer.pipeline.export_files import *  # noqa: F403
