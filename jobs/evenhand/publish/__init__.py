"""Decides whether a run may publish, and keeps MLflow and the delivery target in step."""
