"""Starts or joins a Ray cluster. Every use of Ray's private API is in this folder."""
