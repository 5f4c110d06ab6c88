"""The ways in which model families write tool calls: one module for each, with its parser and its grammar."""
