"""Whether training helped."""
