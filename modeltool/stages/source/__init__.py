"""Opening a model with its data, choosing where a result goes, and saving it."""
