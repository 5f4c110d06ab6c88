"""How clients reach the server: its sockets, its open connections and the names that it answers to."""
