"""The targets that run a program: NumPy as the reference, and generated machine code on the CPU."""
