"""The batch script; a package so that wheels carry it."""
