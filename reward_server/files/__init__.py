"""Readers for users' files, atomic writes, downloads and caches."""
