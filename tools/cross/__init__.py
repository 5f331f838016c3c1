"""Checks of the platforms that this machine cannot run."""
