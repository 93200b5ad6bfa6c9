"""Real data that Python, Debian or a package on PyPI ships."""
