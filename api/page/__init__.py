"""What the server does for the web page, whose own files are in `web`."""
