"""One module for each syntax in which models write tool calls, with its parser and its grammar."""
