"""One file for each unlearning method."""
