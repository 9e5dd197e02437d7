"""Where a job's time goes. It is loaded only if `MIDDLEWARE_PROFILE` or `MIDDLEWARE_TRACE` is set."""
