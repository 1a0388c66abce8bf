"""Calls to code that users or models wrote, with deadlines and retries."""
