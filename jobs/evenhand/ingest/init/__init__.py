"""What `evenhand init` proposes for a log."""
