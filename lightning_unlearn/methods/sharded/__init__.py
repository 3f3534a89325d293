"""`SISA` and `MergedShards`: separate members for separate rows, in stages that a request replays."""
