"""The one training loop, and the start-up that chooses and verifies its parts."""
