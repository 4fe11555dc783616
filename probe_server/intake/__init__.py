"""The two ways by which calls reach the server: gRPC, and a shared folder."""
