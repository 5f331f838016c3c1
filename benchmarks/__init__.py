"""Hearth beside its peers, in one process. Run it with ./dev bench."""
