"""The numerical work that several models share. Each file serves one family of models."""
