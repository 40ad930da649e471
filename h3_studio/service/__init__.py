"""Request handling that is independent of the transport: jobs, file storage and safety checks."""
