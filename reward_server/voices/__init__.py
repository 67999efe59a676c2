"""Prompt data sets, and the bank of encoded voices made from one."""
