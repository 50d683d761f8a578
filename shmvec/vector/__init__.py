"""The vector env classes, which present a stepper through the interfaces that trainers expect."""
