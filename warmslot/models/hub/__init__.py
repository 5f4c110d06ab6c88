"""Gets a model from a hub repository, or from the cache that Hugging Face's tools and llama.cpp share."""
