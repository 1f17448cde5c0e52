"""Microcontrollers: TensorFlow Lite Micro, and Arm's compiler for the Ethos-U."""
