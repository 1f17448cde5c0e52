"""OpenCV's dnn module."""
