"""The libraries whose models can be built by name: one file and one row of `table` for each."""
