"""A seeded simulation of a whole server. Only Ray, the sockets, the threads and the model are stand-ins."""
