"""Named arrays in, named arrays out, on any runtime."""
