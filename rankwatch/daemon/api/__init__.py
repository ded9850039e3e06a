"""The socket: its server, and a module for each kind of request."""
