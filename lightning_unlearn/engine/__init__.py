"""What every method shares: the way of a request, and the runs inside the Trainer."""
