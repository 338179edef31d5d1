"""What lets a reproducer run without a GPU. Each module's `install()` is called only in a reproducer's process."""
