"""Notifiers: the signals and commands that a pod has declared, run on request or when its CPUs change."""
