"""A sweep's summary for a terminal, for a CI server and for a browser."""
