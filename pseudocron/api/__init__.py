"""What users call. Each function takes the site first; methods.py turns it into a public name."""
