"""One module a task. Each turns batches into per-sample records, and records into scores."""
