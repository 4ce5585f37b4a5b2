"""The intermediate representation: index expressions, scalar formulas, and a graph of values."""
