"""Each API dialect: its request body, how that becomes a request, and its response writer."""
