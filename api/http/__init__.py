"""The HTTP server: its sockets, its guards and routes, and the reading and writing of bodies."""
