"""The HTML reports and their charts."""
