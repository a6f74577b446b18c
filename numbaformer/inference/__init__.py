"""Running a trained model: the engine, decoding with a KV cache, search and sampling."""
