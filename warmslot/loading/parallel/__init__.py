"""Runs one model on several devices of one machine, each of which is a *rank*."""
