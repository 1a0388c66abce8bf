"""The one training loop, with its step, the hosts that steer it, and what it reports."""
