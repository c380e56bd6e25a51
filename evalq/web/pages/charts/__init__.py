"""Where the marks of each chart go. The templates draw them as SVG."""
