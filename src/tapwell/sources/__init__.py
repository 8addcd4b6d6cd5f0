"""Reading an HTTP API: requests, signing in, retries and paging."""
