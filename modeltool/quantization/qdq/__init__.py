"""From a float graph and a plan to Q/DQ nodes, and back."""
