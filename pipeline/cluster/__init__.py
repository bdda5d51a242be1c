"""Stages as SLURM jobs: what each asks for, what is fetched and frozen for it, and its batch script."""
