"""Tokenisation, detokenisation and Jinja chat templates."""
