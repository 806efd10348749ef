"""`threadctx doctor` and `report()`."""
