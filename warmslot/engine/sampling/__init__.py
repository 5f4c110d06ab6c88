"""The host's part of sampling and of pooling embeddings."""
