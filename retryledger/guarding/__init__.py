"""Guards: they decide whether a call that the program makes itself may leave, and record it."""
