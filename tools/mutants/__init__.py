"""A mutation tester: it plants one fault at a time, in memory, and asks whether any test notices."""
