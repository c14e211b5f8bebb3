"""Each module reads one subject through a `Host` and returns records."""
