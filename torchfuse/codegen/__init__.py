"""Prints a schedule's statements as C++, CUDA or HIP. All C text is made here, or is a header."""
