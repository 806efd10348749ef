"""What users import for a framework. Importing this package imports none of them."""
