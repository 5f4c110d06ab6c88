"""The sockets, shared memory and threads that carry commands, tokens and KV between processes."""
