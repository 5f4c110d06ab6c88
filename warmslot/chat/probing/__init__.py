"""Derives the markup of replies from a chat template, by rendering small conversations and comparing the results."""
