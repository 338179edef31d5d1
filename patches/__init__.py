"""One file for each patch, in a folder for each library. Names with a leading underscore are shared helpers."""
