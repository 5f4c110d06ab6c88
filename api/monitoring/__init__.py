"""The metrics, the request log, the trace file and the data of the web page."""
