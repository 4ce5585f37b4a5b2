"""The vectorised, threaded CPU target."""
