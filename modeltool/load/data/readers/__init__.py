"""One reader for each data format. `find` holds the table that chooses among them."""
