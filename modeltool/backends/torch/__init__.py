"""Running a module in torch."""
