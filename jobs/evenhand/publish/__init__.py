"""Versions of the published lists, and the gate before them.

Decides whether a run may publish, and keeps MLflow and the delivery target in step.
"""
