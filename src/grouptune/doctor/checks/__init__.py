"""The diagnoses, one module for each subject."""
