"""Plain data and small utilities that every layer shares."""
