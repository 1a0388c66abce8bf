"""Turns a script's data sets into the tables and token rows that training reads."""
