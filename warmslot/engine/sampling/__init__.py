"""The host's part of sampling, and the pooling of embeddings."""
