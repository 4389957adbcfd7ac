"""Running a backend in another process, so that its crashes and hangs become findings."""
