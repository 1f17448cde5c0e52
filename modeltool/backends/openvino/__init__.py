"""Running a graph in OpenVINO."""
