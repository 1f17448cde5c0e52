"""The configuration file, the whole job and its gates."""
