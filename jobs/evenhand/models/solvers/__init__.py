"""The numerical work that several models share."""
